"""The pipelines and stored files that are pinned of commit d616d30."""

import os
import shutil
from pathlib import Path

import headrace
from headrace.config.compose import load_settings
from tests.compat import cases
from tests.support.runs import launch_here, train_here
from train.workflows.predict import predict

PINNED = Path(__file__).parent / "d616d30"
RECORDED_IN = "/tmp/headrace-pins"  # stored predictions name their table by its absolute path

_PHOTOS = ["data.path=lake", "loader.batch_size=8", "shuffle.window_rows=12", "data.val_fraction=0.25"]
_SCENES = ["data.path=scenes", "loader.batch_size=4", "shuffle.window_rows=8", "data.val_fraction=0.25"]
_TOKENS = ["text.tokenizer=lake/_tokenizer", "text.max_length=16"]
_PACKED = [*_TOKENS, "text.eos_id=3", "loader.batch_size=4"]
_SOURCES = [
    "data.sources.a={path: lake/part\\=0, weight: 3}",
    "data.sources.b={path: lake/part\\=1, weight: {0: 1, 2: 5}}",
    "data.val_fraction=0.25",
]
_RAW = ["task=raw", "data.keep=[id]", "loader.batch_size=10"]

BATCH_CASES = {
    "classify": [*_PHOTOS, "image_size=32"],
    "classify by path": [*_SCENES, "image_size=16", "data.columns.image=path"],
    "classify a ClassLabel": [*_SCENES, "image_size=16"],
    "RandAugment, Mixup and CutMix": [
        *_PHOTOS,
        "image_size=32",
        "augment=randaugment",
        "batch_mix={mixup: 1, cutmix: 1}",
    ],
    "lanes": [*_PHOTOS, "image_size=[16,24]", "shuffle.lanes=2"],
    "multilabel": [*_PHOTOS, "task=multilabel", "image_size=16", "data.columns.label=box_names"],
    "multilabel flags": [*_SCENES, "task=multilabel", "image_size=16", "data.columns.label=flags"],
    "regress": [*_PHOTOS, "task=regress", "image_size=16", "data.columns.label=weight", "augment=imagenet"],
    "detect": [*_PHOTOS, "task=detect", "data.columns.label=box_names", "image_size=48"],
    "segment": [*_SCENES, "task=segment", "image_size=16"],
    "contrastive": [*_PHOTOS, "task=contrastive", "image_size=24"],
    "clip": [*_PHOTOS, *_TOKENS, "task=clip", "image_size=16"],
    "image_text": [*_PHOTOS, *_TOKENS, "task=image_text", "image_size=16"],
    "text at the default length": [*_PHOTOS, "task=text", "text.tokenizer=lake/_tokenizer"],
    "text in buckets": [*_PHOTOS, *_TOKENS, "task=text", "text.bucket=true"],
    "text pairs": [*_SCENES, *_TOKENS, "task=text", "data.columns.text=prompt", "data.columns.text_pair=response"],
    "mlm": [*_PHOTOS, *_TOKENS, "task=mlm"],
    "clm": [*_PHOTOS, *_PACKED, "task=clm"],
    "clm on sources": [*_SOURCES, *_PACKED, "task=clm"],
    "sft": [*_SCENES, *_PACKED, "task=sft"],
    "raw": [*_PHOTOS, "task=raw", "data.keep=[id,ids,weight]", "data.lists=padded"],
    "raw on a list of paths": [*_RAW, "data.path=[lake/part=1,lake/part=0]"],
    "raw on sources": [*_SOURCES, *_RAW],
}
STATES = {  # each is saved at step 3
    "photos": BATCH_CASES["classify"],
    "by path": BATCH_CASES["classify by path"],
    "sources": BATCH_CASES["clm on sources"],
    "refresh": [*_RAW, "data.path=lake", "data.refresh=true"],
    # The defaults of these have changed since: the last rows, the order of paths, the window, and the rows held out.
    "unshuffled": [*_RAW, "data.path=[lake/part=1,lake/part=0]", "shuffle.enabled=false"],
    "sorted": ["task=text", "data.path=sorted", "text.vocab_size=9", "loader.batch_size=8"],
    "a share of a list of paths": [*_RAW, "data.path=[lake/part=0,lake/part=1]", "data.val_fraction=0.25"],
}

_SMALL_RUN = ["model.args.width=2", "optimizer=sgd", "optimizer.lr=0.01"]
SNAPSHOT = [*_SCENES, "image_size=16", "snapshot.enabled=true"]
RUNS = {  # each stopped at step 2, and is resumed to step 4
    "snapshot_run": [*SNAPSHOT, *_SMALL_RUN],
    "sources_run": [*_SOURCES, "loader.batch_size=4", "image_size=16", *_SMALL_RUN],
}


def copy_tables():
    cases.copy_lake()
    for name in ("scenes", "sorted"):
        shutil.copytree(PINNED / name, name)
        for path in Path(name).rglob("*"):
            os.utime(path, (cases.MODIFIED_AT, cases.MODIFIED_AT))


def resumed_digests(overrides, state):
    """The batches that follow a state, into a later epoch."""
    pipe = headrace.load(*overrides).restored(state)
    steps = {f"step {step}": pipe.batch(step) for step in (3, 4, 9)}
    batches = steps | ({"validation": pipe.validation.batch(0)} if pipe.validation else {})
    return {where: {name: cases.digest(array) for name, array in batch.items()} for where, batch in batches.items()}


def train_to(step, name):
    return train_here(name, *RUNS[name], f"train.max_steps={step}")


def predict_scenes():
    typed = ["data.path=scenes", "loader.batch_size=4", "predict.file_rows=4", "data.keep=[id]"]
    settings = load_settings([*typed, "model.init_from=snapshot_run/model.pt", "predict.out=predictions"])
    return predict(settings, lambda event: None, launch_here)
