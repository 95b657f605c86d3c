"""Validated, frozen settings of a training run. The defaults live in `conf/`."""

from typing import Annotated, Any

import yaml
from pydantic import Field, NonNegativeInt, PositiveInt

from pipelines.lake.storage import shown
from pipelines.settings import Auto, Cpus, Location, PipelineSettings, Section, Target


class Model(Section):
    name: str
    pretrained: bool
    args: dict[str, Any]


class Train(Section):
    epochs: PositiveInt
    max_steps: PositiveInt | None
    checkpoint_every: PositiveInt
    warmup: Annotated[float, Field(ge=0, lt=1)]


class Scale(Section):
    workers: PositiveInt | Auto
    cpus_per_worker: Cpus | Auto
    gpus_per_worker: Annotated[NonNegativeInt, Field(le=1)] | Auto
    threads: PositiveInt | Auto


class Run(Section):
    dir: Location | None
    accept_changed_code: bool


class RunSettings(PipelineSettings):
    model: Model
    optimizer: Target
    train: Train
    scale: Scale
    run: Run

    def as_yaml(self) -> str:
        """For reading. The values of `storage.options` may be secret, so they stay out."""
        values = self.model_dump(mode="json")
        values["storage"]["options"] = dict.fromkeys(self.storage.options, "<hidden>")
        return shown(yaml.safe_dump(values, sort_keys=False, allow_unicode=True))
