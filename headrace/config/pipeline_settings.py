"""Validated, frozen settings of a pipeline. The defaults live in `conf/`."""

from functools import cache
from operator import attrgetter
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from headrace.config.bucket_settings import Buckets
from headrace.config.numbers import with_numbers
from headrace.config.section import (
    Auto,
    Classes,
    Cpus,
    Function,
    Location,
    Locations,
    NameOrFolder,
    Names,
    Section,
    Size,
    Steps,
    Target,
    TemplateOrFile,
)

TRANSFORM_LISTS = ("augment", "val_augment", "views", "batch_steps")
FUNCTIONS = ("prepare", "map", "val_map", "collate")
TAKE_OBJECTS = (*TRANSFORM_LISTS, *FUNCTIONS, "fields")  # the settings that a script may give its own objects
PLANNABLE = ("loader.batch_size", "image_size", "text.max_length")  # these may have a value from each step on

_BOX_FORMAT_ALIASES = {"xywh": "coco", "xyxy": "voc", "pascal_voc": "voc"}

Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class SourceTable(Section):
    """One table of `data.sources`. Its filters add to those of `data`, and its other settings replace theirs."""

    path: Locations
    weight: Weight | dict[NonNegativeInt, Weight] | None = None  # a dict has the weight from each step on
    filter: str | None = None
    columns: dict[str, str] = Field(default_factory=dict)
    version: NonNegativeInt | None = None
    val_path: Locations | None = None
    val_filter: str | None = None
    image_root: Location | None = None
    is_dropped: bool = Field(
        False, exclude=True
    )  # a run began with it, and keeps it so that row ids keep their meaning

    @property
    def schedule(self) -> dict[int, float]:
        """The weight from each step on, in the order of the steps. It is empty if no weight is given."""
        if isinstance(self.weight, dict):
            return dict(sorted(self.weight.items()))
        return {} if self.weight is None else {0: self.weight}

    def weight_at(self, step: int, *, default: float = 0) -> float:
        return next((weight for at, weight in reversed(self.schedule.items()) if at <= step), default)


def _both(first: str | None, second: str | None) -> str | None:
    return f"({first}) AND ({second})" if first and second else first or second


class Data(Section):
    may_be_auto = ("image_bits", "box_format")
    outside_recipe = (
        *("path", "is_stand_in"),  # a table may move, and the index pins its files
        "max_bad_rows",  # which only decides when a run stops
        # A task records those that it reads:
        *("columns", "image_root", "confine_paths", "image_bits", "image_shape", "box_format", "max_pixels"),
    )

    path: Locations | None
    val_path: Locations | None
    filter: str | None
    val_filter: str | None
    val_fraction: Annotated[float, Field(ge=0, lt=1)]
    columns: dict[str, str]
    keep: Names
    version: NonNegativeInt | None
    sources: dict[str, SourceTable]
    refresh: bool
    val_key: str | None
    classes: Classes | None
    nulls: Literal["objects", "fill", "mask"]
    lists: Literal["objects", "padded", "offsets"]
    fill_value: int | float
    list_length: int | None  # a negative one keeps a list's last items
    confine_paths: bool
    image_bits: Annotated[int, Field(ge=8, le=16)] = 16
    image_root: Location | None
    image_shape: tuple[PositiveInt, PositiveInt, Annotated[Literal[1, 3, 4], BeforeValidator(with_numbers)]] | None
    box_format: Annotated[
        Literal["coco", "voc", "yolo", "coco_fractions", "voc_fractions", "yolo_pixels"],
        BeforeValidator(lambda name: _BOX_FORMAT_ALIASES.get(str(name), name)),
    ] = "coco"
    max_pixels: PositiveInt
    max_bad_rows: NonNegativeInt
    is_stand_in: bool = Field(False, exclude=True)  # no table was named, so the bundled sample took its place
    _source_name: str = ""

    def recipe(self, key: str) -> dict[str, Any]:
        weights = {f"{key}.sources.{name}.weight": source.schedule for name, source in self.sources.items()}
        return super().recipe(key) | {f"{key}.sources": list(self.sources), **weights}

    def setting(self, name: str) -> str:
        """The full name of a setting, as the user wrote it: under `data`, or under the source that this stands for."""
        return f"data.sources.{self._source_name}.{name}" if self._source_name else f"data.{name}"

    @property
    def is_a_source(self) -> bool:
        return bool(self._source_name)

    def of_source(self, name: str) -> Self:
        """The section as if this source were the only table."""
        source = self.sources[name]
        own = {
            "sources": {},
            "path": source.path,
            "version": source.version,
            "filter": _both(self.filter, source.filter),
            "val_path": source.val_path,
            "val_filter": _both(self.val_filter, source.val_filter),
            "val_fraction": 0 if source.val_path or source.val_filter else self.val_fraction,
            "columns": self.columns | source.columns,
            "image_root": source.image_root or self.image_root,
        }
        data = self.model_copy(update=own)
        data._source_name = name
        return data

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.refresh and self.version is not None:
            raise ValueError("data.refresh follows the table's newest files, so leave out data.version")
        if not self.sources and self.path is None:
            raise ValueError("give data.path or data.sources")
        for name in ("path", "val_path", "version") if self.sources else ():
            if getattr(self, name) is not None:
                raise ValueError(f"data.{name} has no effect with data.sources; give a source its own {name}")
        if self.val_fraction and (self.val_path or self.val_filter):
            raise ValueError(
                f"data.val_fraction={self.val_fraction} and data.val_path or data.val_filter both choose "
                "the validation rows; set those to null (the bundled sample sets data.val_path), or the fraction to 0"
            )
        if self.val_key and not self.val_fraction:
            raise ValueError(f"data.val_key={self.val_key} decides which rows data.val_fraction takes, so set that too")
        if self.list_length == 0:
            raise ValueError("data.list_length=0 would keep nothing; N keeps a list's first N items, and -N its last")
        if self.fill_value and self.nulls == "objects" and self.lists != "padded":
            raise ValueError(f"data.fill_value={self.fill_value} needs data.nulls=fill or mask, or data.lists=padded")
        return self

    @model_validator(mode="after")
    def _weights_make_shares(self) -> Self:
        schedules = {name: source.schedule for name, source in self.sources.items()}
        if not any(schedules.values()):
            return self
        for name, schedule in schedules.items():
            if 0 not in schedule:
                way_out = "add one, such as {0: 0, …}" if schedule else "give every source one, or none"
                raise ValueError(f"data.sources.{name} has no weight for step 0; {way_out}")
        current = dict.fromkeys(schedules, 0.0)
        for step in sorted({step for schedule in schedules.values() for step in schedule}):
            current |= {name: schedule[step] for name, schedule in schedules.items() if step in schedule}
            if not any(current.values()):
                raise ValueError(f"every weight of data.sources is 0 from step {step}")
        return self


class Task(Section):
    name: str
    samples: Target
    objective: Target | None
    model: str | None

    def recipe(self, key: str) -> dict[str, Any]:
        """The other two are the model's half."""
        return {key: self.name, f"{key}.samples": self.samples}


class Text(Section):
    may_be_auto = ("max_length",)

    tokenizer: NameOrFolder | None
    max_length: Annotated[int, Field(ge=2)] = 128
    mask_probability: Annotated[float, Field(gt=0, lt=1)]
    vocab_size: PositiveInt | None
    pad_id: NonNegativeInt | None
    mask_id: NonNegativeInt | None
    special_ids: tuple[NonNegativeInt, ...]
    eos_id: NonNegativeInt | None = None
    chat_template: TemplateOrFile | None = None
    bucket: bool = False


class BatchMix(Section):
    mixup: Weight = 0
    cutmix: Weight = 0
    probability: Annotated[float, Field(ge=0, le=1)] = 1

    @property
    def is_on(self) -> bool:
        return bool(self.mixup or self.cutmix)

    def recipe(self, key: str) -> dict[str, Any]:
        return {key: self.model_dump() if self.is_on else None}


class Sampling(Section):
    balance: bool
    weight: str | None


class Shuffle(Section):
    may_be_auto = ("window_bytes", "window_rows", "sequences")

    enabled: bool
    window_bytes: Annotated[Size, Field(gt=0)] = 512 * 2**20
    window_rows: PositiveInt | None = 1_000_000
    lanes: PositiveInt
    sequences: bool = True


class Loader(Section):
    may_be_auto = ("drop_last",)
    outside_recipe = (
        *("fast_path", "decode"),  # a task that decodes images records these
        *("actors", "cpus_per_actor", "on_trainer_nodes", "ticket_steps", "prefetch_tickets", "read_ahead"),
        "timeout_seconds",
    )

    batch_size: PositiveInt
    drop_last: bool = True
    fast_path: bool
    decode: Literal["actors", "device"]
    actors: PositiveInt | Auto
    cpus_per_actor: Cpus | Auto
    on_trainer_nodes: bool
    ticket_steps: PositiveInt | Auto
    prefetch_tickets: PositiveInt
    read_ahead: NonNegativeInt | Auto
    timeout_seconds: PositiveFloat


class Cache(Section):
    memory_bytes: Size | Auto
    disk_bytes: Size
    dir: Location


class Storage(Section):
    options: dict[str, Any] = Field(repr=False)
    threads: PositiveInt | Auto
    retries: NonNegativeInt
    timeout_seconds: PositiveFloat
    assume_no_log: bool

    def threads_to_feed(self, cores: int = 1) -> int:
        """A connection to a cloud's storage brings about as many photos as one or two cores can decode."""
        return max(16, cores // 2) if self.threads == "auto" else self.threads


class Snapshot(Section):
    may_be_auto = ("size",)
    outside_recipe = ("dir",)

    enabled: bool
    dir: Location
    size: PositiveInt | None = 256
    steps: Steps
    format: Literal["jpeg", "raw"]
    quality: Annotated[int, Field(ge=1, le=100)]
    spread: bool

    def recipe(self, key: str) -> dict[str, Any]:
        recipe = super().recipe(key) if self.enabled else {f"{key}.enabled": False}
        if self.is_auto("size"):  # the task then chooses it, and records it
            recipe.pop(f"{key}.size", None)
        return recipe


class Ray(Section):
    address: str | None
    autoscaler: bool | Auto
    verbose: bool


class PipelineSettings(Section):
    """All that is needed to build batches, without the settings of a model or of training."""

    outside_recipe = (
        *("image_size", "augment", "val_augment", "views", "text", "fields"),  # a task records those that it reads
        *("cache", "storage", "engine", "ray"),
        "plans",  # which have entries of their own
    )

    seed: Annotated[int, Field(ge=0, lt=2**63)]
    data: Data
    task: Task
    image_size: PositiveInt | tuple[PositiveInt, PositiveInt]
    augment: Steps
    val_augment: Steps | None
    views: Annotated[int, Field(ge=2)] | Annotated[tuple[Steps, ...], Field(min_length=2)]
    fields: dict[str, Target]
    prepare: Function | None
    map: Function | None
    val_map: Function | None
    collate: Function | None
    batch_mix: BatchMix
    batch_steps: tuple[Target, ...]
    text: Text
    sampling: Sampling
    shuffle: Shuffle
    buckets: Buckets
    loader: Loader
    cache: Cache
    storage: Storage
    snapshot: Snapshot
    engine: Literal["ray", "local"]
    ray: Ray
    # Each planned setting's value from each step on. The setting itself has the one in force; see `at`.
    plans: dict[str, dict[int, Any]] = Field(default_factory=dict, exclude=True)

    def at(self, step: int) -> Self:
        """The settings with the values that are planned for a step."""
        return self.changed({key: plan[max(at for at in plan if at <= step)] for key, plan in self.plans.items()})

    def value_of(self, key: str) -> Any:
        return attrgetter(key)(self)

    def planned_values(self, key: str) -> list[Any]:
        """All values that a setting takes, from first to last."""
        return list(self.plans[key].values()) if key in self.plans else [self.value_of(key)]

    @field_validator("loader")
    @classmethod
    def _no_row_is_always_dropped(cls, loader: Loader, info: ValidationInfo) -> Loader:
        """Without a shuffle, the same last rows would be dropped in every epoch. So would a small bucket."""
        is_in_order = "shuffle" in info.data and not info.data["shuffle"].enabled
        keeps_tail = is_in_order or ("buckets" in info.data and info.data["buckets"].by)
        return loader.with_chosen(drop_last=False) if keeps_tail and loader.is_auto("drop_last") else loader

    def by_source(self) -> dict[str, Self]:
        """The settings of each of `data.sources`, as if it were the only table."""
        return {name: self.model_copy(update={"data": self.data.of_source(name)}) for name in self.data.sources}

    def each_table(self) -> list[Self]:
        """The settings of each source, or just these."""
        return list(self.by_source().values()) or [self]


SomeSettings = TypeVar("SomeSettings", bound=PipelineSettings)


@cache
def setting_adapter(setting: str) -> TypeAdapter[Any]:
    """Validates a value of the setting with this dotted name."""
    kind: Any = PipelineSettings
    for part in setting.split("."):
        declared = kind.model_fields[part]
        kind = declared.annotation
    return TypeAdapter(Annotated[kind, *declared.metadata] if declared.metadata else kind)
