"""A section of settings for each command, and all settings together. The defaults live in `conf/`."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from headrace.config.section import Auto, Location, Names, Section, Size
from headrace.config.training_settings import RunSettings, Tune


class Describe(Section):
    step: NonNegativeInt | None
    picture: Location | None
    scan: bool


class Bench(Section):
    model: bool


class Cluster(Section):
    cpu_nodes: NonNegativeInt
    trainer_nodes: NonNegativeInt
    cpus_per_node: PositiveInt
    object_store_bytes: Annotated[Size, Field(ge=80 * 2**20)]
    port: Annotated[int, Field(ge=0, lt=2**16)]


class Pack(Section):
    source: Location | None
    out: Location | None
    format: Literal[
        "auto", "folder", "coco", "coco_masks", "voc", "voc_masks", "yolo", "masks", "csv", "jsonl", "audio", "video",
        "webdataset",
    ]  # fmt: skip
    images: Location | None
    masks: Location | None
    partition_by: Names
    row_group_bytes: Annotated[Size, Field(gt=0)]
    file_bytes: Annotated[Size, Field(gt=0)]
    encoding: str
    delimiter: str | None
    quoting: bool | Auto
    skip_lines: NonNegativeInt
    types: dict[str, Literal["text", "integer", "float"]]
    key_ends: Literal["auto", "first_dot", "last_dot"]


class Predict(Section):
    out: Location | None
    top: PositiveInt
    min_score: Annotated[float, Field(ge=0, le=1)] | None
    embeddings: bool
    file_rows: PositiveInt | Auto


class Prune(Section):
    """Settings of the `cache` command."""

    cache: bool
    snapshots: bool
    older_than_days: Annotated[float, Field(ge=0)]


class Settings(RunSettings):
    """The whole config: a training run's settings, and a section for each command that has its own."""

    bench: Bench
    cluster: Cluster
    describe: Describe
    pack: Pack
    predict: Predict
    prune: Prune
    tune: Tune
