"""The work that every loader does, and one way of running it."""

import json
from dataclasses import asdict, dataclass

import psutil

CORES = len(psutil.Process().cpu_affinity())
CUTOUT = 8
# The first epoch of the other main workloads is over too soon to be timed. It passes while the loader warms up.
EPOCHS_TIMED_APART = ("photos",)


@dataclass(frozen=True)
class Workload:
    name: str
    kind: str  # of work: crop, cutout, boxes, titles or tokens
    size: int  # an image's side, or a row's tokens
    rows: int
    group_rows: int
    overrides: tuple[str, ...]  # the same work, for Headrace
    batch_size: int = 64
    epochs: int = 20  # more than any loader gets through
    normalised: bool = False
    two_classes: tuple = ()
    is_far: bool = False  # whether it is read from S3, with a delay for each request


_IDS = ("text.vocab_size=30000", "text.pad_id=0", "text.mask_id=1")
_TOKENIZER = "text.tokenizer=${data.path}/_tokenizer"
FORMATS = ("turned", "progressive", "png", "webp")
# A tenth of the lake's table. A window holds about 1,000 photos, as a peer's shuffle buffer does.
LAKE_CACHE_BYTES = 370_000_000
_SMALL_CACHE = (f"cache.memory_bytes={LAKE_CACHE_BYTES}", "cache.disk_bytes=0", "shuffle.window_bytes=160MB")
WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("lake", "crop", 224, 24_000, 40, ("augment=imagenet", *_SMALL_CACHE), is_far=True),
        Workload("photos", "crop", 224, 8_000, 40, ("augment=imagenet",), epochs=40),
        Workload("thumbnails", "cutout", 32, 100_000, 2_500, ("augment=cifar", "image_size=32"), 256, epochs=100),
        Workload("tokens", "tokens", 128, 500_000, 20_000, ("task=text", *_IDS), 256, epochs=400),
        *(Workload(name, "crop", 224, 2_000, 40, ("augment=imagenet",), epochs=200) for name in FORMATS),
        Workload("random", "cutout", 256, 45_000, 400, ("experiment=random",), normalised=True, two_classes=(0, 13)),
        Workload("cifar10", "cutout", 32, 0, 0, ("experiment=cifar10",), 64, 100, True, ("dog", "truck")),
        Workload("coco", "boxes", 64, 4_000, 40, ("experiment=coco",), normalised=True),
        Workload("detection", "boxes", 224, 4_000, 40, ("task=detect",)),
        Workload("catalogue", "titles", 224, 4_000, 40, ("task=image_text", _TOKENIZER), 100),
    ]
}


@dataclass(frozen=True)
class Case:
    name: str  # of the workload
    table: str  # a folder or a URL
    batch_size: int  # of all ranks together
    seconds: float
    classes: tuple = ()  # the labels to keep; none: all
    model: bool = False
    ranks: int = 1
    overrides: tuple[str, ...] = ()  # more, for Headrace
    copy: str = ""  # the folder of the table in a peer's own format

    @property
    def workload(self):
        return WORKLOADS[self.name]

    @property
    def rank_batch_size(self):
        return self.batch_size // self.ranks

    @property
    def workers(self):
        return max(1, CORES // self.ranks)

    @property
    def columns(self):
        kinds = {"tokens": ["text"], "boxes": ["image", "boxes"], "titles": ["image", "text"]}
        return [*kinds.get(self.workload.kind, ["image"]), "label"]

    def headrace_settings(self):
        settings = [f"data.path={self.table}", f"loader.batch_size={self.batch_size}", *self.workload.overrides]
        if self.classes:
            settings.append(f"data.filter=label IN {tuple(self.classes)}")
        return [*settings, *self.overrides]

    def __str__(self):
        notes = {"two classes": bool(self.classes), "model": self.model, f"{self.ranks} ranks": self.ranks > 1}
        return ", ".join([self.name, f"batch {self.batch_size}", *(note for note, applies in notes.items() if applies)])

    def as_json(self):
        return json.dumps(asdict(self))


def default_case(name, table, seconds=0):
    return Case(name, str(table), WORKLOADS[name].batch_size, seconds)
