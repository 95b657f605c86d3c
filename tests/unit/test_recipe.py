"""Each setting either is in the recipe, so that a resume refuses a change to it, or leaves the batches alone."""

import shutil

import numpy as np
import pyarrow as pa
import pytest

import headrace
from headrace.config.pipeline_settings import PipelineSettings, SourceTable
from headrace.config.section import Section
from headrace.errors import HeadraceError
from tests.support.tables import assert_same, encode, pixels, write

RESIZE = "[{_target_: albumentations.Resize, height: 8, width: 8}]"
FLIP = "[{_target_: albumentations.VerticalFlip, p: 1}]"
IDS = ["text.vocab_size=50", "text.pad_id=0"]
# For each kind of pipeline: its own overrides, and another value for each setting that it is the first to use.
CHANGES = {
    "photos": (
        ["image_size=8", "data.val_fraction=0.25", "data.keep=[id,text]", "data.lists=padded", "batch_mix.mixup=1"],
        f"""seed=1; image_size=6; augment={RESIZE}; val_augment={RESIZE}; data.path=copy; data.filter=id > 3;
        data.val_fraction=0.5; data.val_key=id; data.classes=[1,0]; data.columns.label=other; data.keep=[text];
        data.nulls=mask; data.fill_value=7; data.list_length=2; data.refresh=true; data.max_bad_rows=3;
        data.max_pixels=5000; data.image_bits=12; data.confine_paths=false; data.image_root=copy;
        batch_mix.mixup=0.3; batch_mix.cutmix=1; batch_mix.probability=0.5; sampling.balance=true;
        sampling.weight=id; shuffle.enabled=false; shuffle.window_bytes=9kB; shuffle.window_rows=8; shuffle.lanes=2;
        batch_steps=[{{_target_: {__name__}.doubled}}]; snapshot.enabled=true; task.name=mine; task.model=resnet18;
        task.objective._target_=train.objectives.custom.Custom; loader.batch_size=8; loader.drop_last=false;
        loader.fast_path=false; loader.actors=1; loader.cpus_per_actor=1; loader.on_trainer_nodes=true;
        loader.ticket_steps=3; loader.prefetch_tickets=1; loader.read_ahead=0; loader.timeout_seconds=50;
        cache.memory_bytes=50MB; cache.disk_bytes=0; cache.dir=other; storage.options.anon=true; storage.threads=1;
        storage.retries=1; storage.timeout_seconds=5; storage.assume_no_log=true; engine=local; ray.address=auto;
        ray.autoscaler=false; ray.verbose=true""",
    ),
    "plain photos": (["image_size=8", "data.keep=[text]"], "loader.decode=device; data.lists=offsets"),
    "arrays": (["data.columns.image=flat", "data.image_shape=[4,6,1]", "image_size=4"], "data.image_shape=[6,4,1]"),
    "validation": (["image_size=8", "data.val_filter=id < 8"], "data.val_filter=id < 4; data.val_path=copy"),
    "snapshot": (
        ["image_size=8", "snapshot.enabled=true"],
        f"snapshot.dir=other; snapshot.size=9; snapshot.steps={FLIP}; snapshot.format=raw; snapshot.quality=9;"
        "snapshot.spread=true",
    ),
    "views": (["task=contrastive", "image_size=8"], "views=3"),
    "boxes": (
        [
            "task=detect",
            "image_size=32",
            "data.box_format=coco",
            "data.columns={boxes: boxes.bbox, label: boxes.category}",
        ],
        "data.box_format=voc",
    ),
    "raw": (["task=raw", "data.keep=[id]"], f"task.samples.steps=[{{_target_: {__name__}.doubled}}]"),
    "functions": (
        ["task=raw", "data.keep=[id]", "data.val_fraction=0.25"],
        f"""map={__name__}.doubled; val_map={__name__}.doubled; prepare={__name__}.doubled; collate={__name__}.summed;
        fields.label._target_=headrace.fields.Label""",
    ),
    "texts": (["task=text", *IDS], "text.max_length=3; text.bucket=true; text.vocab_size=60; text.pad_id=1"),
    "buckets": (
        ["image_size=8", "buckets.by=other"],
        """buckets.by=label; buckets.values=[1,0]; buckets.edges=[0]; buckets.batch_size=[2,4];
        buckets.image_size=[8,4]""",
    ),
    "masked": (
        ["task=mlm", *IDS, "text.mask_id=1"],
        "text.mask_id=2; text.mask_probability=0.9; text.special_ids=[5,6,7]",
    ),
    "documents": (["task=clm", *IDS, "text.max_length=4"], "text.eos_id=1; shuffle.sequences=false"),
    "chats": (
        [
            "task=sft",
            "data.columns.messages=chat",
            "text.tokenizer=tokenizer",
            "text.max_length=4",
            "text.chat_template=0.jinja",
        ],
        "text.chat_template=1.jinja",
    ),
    "words": (["task=text", "data.columns.text=words", "text.tokenizer=tokenizer"], "text.tokenizer=reversed"),
    "versions": (["task=raw", "data.keep=[id]", "data.path=delta"], "data.version=0"),
    "sources": (
        ["image_size=8", "data.path=null", "data.sources={a: {path: t, weight: 1}, b: {path: delta, weight: 1}}"],
        """data.sources.a.path=copy; data.sources.a.weight=3; data.sources.a.filter=id > 3;
        data.sources.a.columns.label=other; data.sources.b.version=0; data.sources.a.val_path=copy;
        data.sources.a.val_filter=id < 4; data.sources.a.image_root=copy""",
    ),
}


def doubled(values):
    return {**values, "id": 2 * values["id"]}


def summed(samples):
    return {"id": np.cumsum([sample["id"] for sample in samples])}


def changes_of(kind):
    return [change.strip() for change in CHANGES[kind][1].split(";")]


def test_every_setting_is_tried():
    def names(kind, prefix=""):
        for name, field in kind.model_fields.items():
            section = SourceTable if name == "sources" else field.annotation
            if isinstance(section, type) and issubclass(section, Section):
                yield from names(section, f"{prefix}{name}.")
            elif not field.exclude:
                yield f"{prefix}{name}"

    typed = [change.partition("=")[0] for kind in CHANGES for change in changes_of(kind)]
    tried = [f"{key.replace('sources.a.', 'sources.').replace('sources.b.', 'sources.')}." for key in typed]
    assert [name for name in names(PipelineSettings) if not any(key.startswith(f"{name}.") for key in tried)] == []


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from deltalake import write_deltalake

    from tests.support.texts import WORDS, save_tokenizer

    folder, ids = tmp_path_factory.mktemp("recipe"), range(24)
    columns = {
        "id": ids,
        "image": [encode(pixels(n)) for n in ids],
        "flat": [pixels(n, 4, 6)[..., 0].tobytes() for n in ids],
        "label": [n % 2 for n in ids],
        "other": [n // 2 % 2 for n in ids],
        "text": [[5 + n, 6, 7, 8, 9][: 1 + n % 5] for n in ids],
        "words": [WORDS[n] for n in ids],
        "chat": [[{"role": role, "content": WORDS[n]} for role in ("user", "assistant")] for n in ids],
        "boxes": [[{"bbox": [4.0, 5.0, 20.0, 30.0], "category": n % 2}] for n in ids],
    }
    write(folder / "t/0.parquet", columns, 4)
    shutil.copytree(folder / "t", folder / "copy")
    for _ in range(2):
        write_deltalake(folder / "delta", pa.table(columns), mode="append")
    for n in range(2):
        (folder / f"{n}.jinja").write_text("{% for m in messages %}{{ m.content }} " + WORDS[n] + " {% endfor %}")
    save_tokenizer(folder / "tokenizer")
    save_tokenizer(folder / "reversed", WORDS[::-1])
    return folder


@pytest.mark.parametrize("kind", CHANGES)
def test_a_setting_is_in_the_recipe_or_leaves_the_batches_alone(kind, folder, monkeypatch, jobs_here):
    monkeypatch.chdir(folder)
    common = ["data.path=t", "loader.batch_size=4", *CHANGES[kind][0]]
    pipe = headrace.load(*common)
    state = pipe.pins() | {"step": 0}
    for change in changes_of(kind):
        other = headrace.load(*common, change)
        assert other.settings != pipe.settings, change
        try:
            other = other.restored(state)
        except HeadraceError as error:
            assert "with other settings" in str(error), change
            continue
        for ours, theirs in [(pipe, other), *([(pipe.validation, other.validation)] if pipe.validation else [])]:
            for step in (0, ours.steps_per_epoch - 1, ours.steps_per_epoch):
                assert_same(ours.batch(step), theirs.batch(step))
