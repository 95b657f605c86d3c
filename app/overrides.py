"""Turns overrides, as people type them, into what Hydra's grammar accepts."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from pipelines.core.errors import HeadraceError

# The values of these are text, whatever signs they hold.
_TEXT = re.compile(
    r".*(path|filter|dir|root|address|picture|source|out|images|delimiter|init_from|tokenizer|weight|\.(key|secret|token|password))|data\.columns\..*"
)
# These take keys that no config lists.
_OPEN = re.compile(
    r"(storage\.options|model\.args|pack\.types|logging\.wandb_args)(\..+)?|(optimizer|schedule|task\.samples|task\.objective)\..+"
)
# A list or dict typed for one of these replaces what its config group gave.
_REPLACED = ("augment", "optimizer", "schedule")
_GROUPS = dict.fromkeys(["data", "task", "model", "optimizer", "schedule", "experiment"], "")
_GROUPS |= {"shuffle": "; did you mean shuffle.enabled?", "augment": ", such as augment=none"}


@dataclass
class Overrides:
    for_hydra: list[str] = field(default_factory=list)
    afterwards: dict[str, Any] = field(default_factory=dict)  # values for a key that is also a config group


def parse(key: str, value: str) -> Any:
    try:
        return OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException:
        return None


def _quoted(key: str, value: str) -> str:
    parsed = parse("key", value)
    already_quoted = parsed and isinstance(parsed._value, QuotedString)
    if value == "null" or already_quoted:
        return value
    if not _TEXT.fullmatch(key) and value[:1] in ("[", "{") and not parsed:
        raise HeadraceError(f"Cannot read the value of {key}. Close its brackets, and quote text with signs in it.")
    is_plain = parsed and not parsed.is_sweep_override() and not _TEXT.fullmatch(key)
    return value if is_plain else QuotedString(value, Quote.single).with_quotes()


def translate(typed: Iterable[str], *, models: Iterable[str]) -> Overrides:
    """`models` are the names that have a config file; any other is a model's own name."""
    result = Overrides()
    for override in typed:
        key, equals, value = override.partition("=")
        if override.startswith("~"):
            result.for_hydra.append(override)
            continue
        if not equals or not parse(key, "0"):
            raise HeadraceError(f"`{key}` is not an override. Write key=value, and quote a value that has spaces.")
        name = key.lstrip("+")
        if name in ("data.path", "data.val_path") and value.startswith("[") and value.endswith("]"):
            raise HeadraceError(f"{name} takes one file, folder, glob or URL, not a list.")
        value = _quoted(name, value)
        if name in _GROUPS and value.lower() in ("true", "false", "null", "off"):
            raise HeadraceError(f"{name}={value}: {name} is chosen by the name of a config{_GROUPS[name]}.")
        if name in _REPLACED and value[:1] in ("[", "{"):
            result.afterwards[name] = parse(name, value).value()
        elif name == "model" and value not in models and value[:1] != "{":
            result.for_hydra.append(f"model.name={value}")
        elif name in ("data", "shuffle", "experiment", "model"):  # groups with no default, which people add with a plus
            result.for_hydra.append(f"{name}={value}")
        else:
            result.for_hydra.append(f"{'++' + name if _OPEN.fullmatch(name) else key}={value}")
    return result
