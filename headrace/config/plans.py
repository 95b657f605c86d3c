"""Settings that change at planned steps, as in `loader.batch_size={0: 256, 1000: 1024}`."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf
from pydantic import ValidationError

from headrace.config.image_size import resized
from headrace.config.pipeline_settings import PLANNABLE, TRANSFORM_LISTS, SomeSettings, setting_adapter
from headrace.errors import HeadraceError

Plans = dict[str, dict[int, Any]]  # by setting, its value from each step on

_HAS_STEPS = re.compile("|".join([*map(re.escape, PLANNABLE), r"data\.sources\.[^.]+\.weight"]))


def replace_plans(config: DictConfig, assignments: Iterable[tuple[str, Any]]) -> None:
    """Makes each plan the last one that was assigned. Merged like any dict, it has the steps of earlier ones too."""
    last: dict[str, Any] = {}
    for key, value in assignments:
        last.pop(key.rpartition(".")[0], None)  # a single step is meant to be added
        last.update(_plannable_in(key, value))
    for key, plan in last.items():
        if isinstance(plan, dict) and isinstance(OmegaConf.select(config, key), DictConfig):
            OmegaConf.update(config, key, plan, merge=False)


def _plannable_in(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if _HAS_STEPS.fullmatch(key):
        yield key, value
    elif isinstance(value, dict):
        for name, own in value.items():
            yield from _plannable_in(f"{key}.{name}", own)


def take_plans(config: DictConfig) -> Plans:
    """Puts its first value in place of each plan in a config, where other settings may refer to it."""
    plans = {}
    for key in PLANNABLE:
        if isinstance(given := OmegaConf.select(config, key), DictConfig):
            plans[key] = _checked(key, OmegaConf.to_container(given, resolve=True))
            OmegaConf.update(config, key, plans[key][0], merge=False)
    return plans


def _checked(key: str, given: Any) -> dict[int, Any]:
    plan = {}
    for step, value in given.items():
        if not str(step).isdecimal():
            raise HeadraceError(f"{key} has {step!r} for a step. Write a plan like {{0: 256, 1000: 512}}.")
        try:
            plan[int(step)] = setting_adapter(key).validate_python(None if isinstance(value, bool) else value)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Input ")
            raise HeadraceError(f"{key} is {value!r} from step {step}, but it {reason}.") from None
    if 0 not in plan:
        raise HeadraceError(f"{key} has no value for step 0; add one, such as {{0: 256, …}}.")
    return dict(sorted(plan.items()))


def with_plans(settings: SomeSettings, plans: Plans) -> SomeSettings:
    """The settings of step 0, with these plans. Each size in the transforms follows `image_size`, if it is that."""
    plans = {key: plan for key, plan in plans.items() if len(set(plan.values())) > 1}
    sizes = plans.get("image_size", {})
    for key in TRANSFORM_LISTS:
        if sizes and isinstance(transforms := getattr(settings, key), tuple):
            plans[key] = {step: tuple(resized(transforms, sizes[0], size)) for step, size in sizes.items()}
            plans[key][0] = transforms
    return settings.model_copy(update={"plans": plans})
