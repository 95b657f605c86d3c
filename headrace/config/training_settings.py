"""Validated, frozen settings of a training run. The defaults live in `conf/`."""

from typing import Annotated, Any, Literal

import yaml
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

from headrace.config.numbers import with_numbers
from headrace.config.pipeline_settings import PLANNABLE, PipelineSettings
from headrace.config.section import Auto, Cpus, Location, NameOrFolder, Names, Section, Target
from headrace.config.shipped import built_in_targets
from headrace.urls import HIDDEN, redact_settings


class Model(Section):
    name: Annotated[NameOrFolder, BeforeValidator(lambda name: name or "none")]
    target: str | None = Field(alias="_target_")
    args: dict[str, Any]
    text: NameOrFolder
    pretrained: bool
    init_from: Location | None
    freeze: Names

    @field_validator("args")
    @classmethod
    def _with_numbers(cls, args: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        return args if info.data.get("target") else with_numbers(args)  # a user's own model may want text

    @property
    def label(self) -> str:
        """What to call the model: its `_target_` if it has one, and otherwise its name."""
        return self.target or self.name


class Train(Section):
    epochs: PositiveInt
    max_steps: PositiveInt | None
    max_tokens: PositiveInt | None
    validate_every: PositiveInt | None
    checkpoint_every: PositiveInt
    keep_checkpoints: PositiveInt | Literal["all"]
    precision: Literal["fp32", "bf16", "fp16"]
    accumulate: PositiveInt
    clip_grad_norm: PositiveFloat | None
    decay_norms_and_biases: bool
    ema_decay: Annotated[float, Field(gt=0, lt=1)] | None
    compile: bool
    monitor: str
    monitor_mode: Literal["auto", "min", "max"]
    patience: PositiveInt | None


class Logging(Section):
    tensorboard: bool
    wandb: bool
    wandb_args: dict[str, Any]


class Tune(Section):
    search: Literal["auto", "grid", "random", "bayes"]
    trials: PositiveInt
    concurrent: PositiveInt
    early_stop: bool
    grace_epochs: PositiveInt


class Scale(Section):
    """How many ranks train, which the settings call workers, what each gets, and how often they may restart."""

    workers: PositiveInt | Auto
    cpus_per_worker: Cpus | Auto
    gpus_per_worker: Annotated[NonNegativeInt, Field(le=1)] | Auto
    threads: PositiveInt | Auto
    max_restarts: NonNegativeInt
    wait_seconds: PositiveFloat


class Run(Section):
    dir: Location | None
    from_checkpoint: Location | None
    accept_changes: bool
    accept_changed_code: bool


class RunSettings(PipelineSettings):
    """All that a training run needs: the pipeline's settings, and those of the model and the loop."""

    model: Model
    optimizer: Annotated[Target, AfterValidator(with_numbers)]
    schedule: Annotated[Target, AfterValidator(with_numbers)]
    train: Train
    logging: Logging
    scale: Scale
    run: Run

    def as_yaml(self) -> str:
        """The settings as a whole config, without secrets or the values of `storage.options`.

        A built-in task goes by its name alone, so the file stays valid wherever that task's code moves.
        """
        values = self.at(0).model_dump(mode="json", by_alias=True)
        for key in self.plans.keys() & PLANNABLE:
            section, _, name = key.rpartition(".")
            plan = {step: list(own) if isinstance(own, tuple) else own for step, own in self.plans[key].items()}
            (values[section] if section else values)[name] = plan
        for name in [name for name, source in self.data.sources.items() if source.is_dropped]:
            del values["data"]["sources"][name]
        for half, target in built_in_targets(self.task.name).items():
            if (values["task"][half] or {}).get("_target_") == target:
                del values["task"][half]["_target_"]
        for key, section in self:
            if isinstance(section, Section):
                values[key] |= dict.fromkeys(filter(section.is_auto, section.may_be_auto), "auto")
        values["storage"]["options"] = dict.fromkeys(self.storage.options, HIDDEN)
        values["logging"]["wandb_args"] |= dict.fromkeys(self.logging.wandb_args.keys() & {"key"}, HIDDEN)
        return yaml.safe_dump(redact_settings(values), sort_keys=False, allow_unicode=True)
