"""Any field goes under any name, and more than once. Each gives what it gives in its built-in task."""

import json
import pickle
import re
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torchvision.transforms import v2
from transformers import AutoTokenizer

import headrace
from headrace import fields
from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from headrace.pipeline.describe import describe
from headrace.pipeline.pictures import picture
from tests.support.loaders import assert_are_steps
from tests.support.runs import launch_here, result, same_weights, train_here
from tests.support.tables import ROOT, assert_same, encode, joined, labelled, pixels, write
from tests.support.texts import WORDS
from train.state.run_dir import RunDir
from train.workflows.evaluate import evaluate

ROWS = 24
SPECIES, AGES = ["cat", "dog", "eel"], ["adult", "young"]
LABELS = {"species": fields.Label(), "age": fields.Label()}
TYPED_LABELS = [f"fields.{name}._target_=headrace.fields.Label" for name in LABELS]


def animals(ids=range(ROWS), **changed):
    return {
        "id": ids,
        "photo": [encode(pixels(n)) for n in ids],
        "outline": [encode(np.uint8(pixels(n)[..., 0] // 100), "PNG") for n in ids],
        "species": [SPECIES[n % 3] for n in ids],
        "age": [AGES[n % 2] for n in ids],
        "tags": [["wild", "wet", "shy"][n % 2 : 1 + n % 3] for n in ids],
        "traits": [[n % 2, 1, 0] for n in ids],
        "weight": [n / 4 for n in ids],
        "corners": [[[2.0, 3.0, 20.0, 25.0]] * (1 + n % 2) for n in ids],
        "parts": [["ear", "fin"][: 1 + n % 2] for n in ids],
        "chosen": [" ".join(WORDS[n % 9 :][: 1 + n % 7]) for n in ids],
        "rejected": [" ".join(WORDS[20 + n % 5 :][: 1 + n % 4]) for n in ids],
    } | changed


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write(tmp_path_factory.mktemp("animals") / "0.parquet", animals(), 8)


def load(path, chosen, *overrides, **settings):
    return headrace.load(f"data.path={path}", "loader.batch_size=8", *overrides, fields=chosen, **settings)


def named(pipe, name):
    """Each row's label, in the order of the rows."""
    batches = map(pipe.batch, range(pipe.steps_per_epoch))
    rows = joined({own: batch[own] for own in (name, "row_id")} for batch in batches)
    return [pipe.classes_of(name)[number] for number in rows[name][np.argsort(rows["row_id"])]]


AS_IN_TASKS = {  # the field, the task with its columns, and the task's name for each array
    "image": (fields.Image(column="photo"), "classify {image: photo, label: age}", {"x": "image"}),
    "label": (fields.Label(column="species"), "classify {image: photo, label: species}", {"x": "label"}),
    "tags": (fields.Flags(column="tags"), "multilabel {image: photo, label: tags}", {"x": "label"}),
    "flags": (fields.Flags(column="traits"), "multilabel {image: photo, label: traits}", {"x": "label"}),
    "numbers": (fields.Numbers(column="weight"), "regress {image: photo, label: weight}", {"x": "label"}),
    "views": (fields.Views(column="photo"), "contrastive {image: photo}", {"x_view_0": "view_0", "x_view_1": "view_1"}),
    "mask": (
        fields.ImageWithMask(column="photo", mask="outline"),
        "segment {image: photo, mask: outline}",
        {"x": "image", "x_mask": "mask"},
    ),
    "boxes": (
        fields.ImageWithBoxes(column="photo", boxes="corners", label="parts"),
        "detect {image: photo, boxes: corners, label: parts}",
        {"x": "image", "x_boxes": "boxes", "x_box_labels": "box_labels"},
    ),
    "pair": (
        fields.Text(column="chosen", pair="rejected"),
        "text {text: chosen, text_pair: rejected, label: age}",
        {"x": "input_ids", "x_attention_mask": "attention_mask", "x_token_type_ids": "token_type_ids"},
    ),
    "masked": (
        fields.MaskedText(column="chosen"),
        "mlm {text: chosen}",
        {"x": "input_ids", "x_attention_mask": "attention_mask", "x_labels": "labels"},
    ),
}


@pytest.mark.parametrize("case", AS_IN_TASKS)
def test_a_field_gives_its_tasks_arrays_under_any_name_and_twice(table, tokenizer, case):
    field, task, names = AS_IN_TASKS[case]
    name, columns = task.split(" ", 1)
    crop = {"augment": [v2.RandomResizedCrop(16)]} if isinstance(field, fields.Image) else {}
    typed = ["shuffle.enabled=false", f"text.tokenizer={tokenizer}"]
    reference = load(table, {}, f"task={name}", f"++data.columns={columns}", *typed, **crop)
    expected = reference.batch(1)
    for functions in ({}, {"map": dict.copy}):
        pipe = load(table, {"age": fields.Label(), "x": field, "y": field}, *typed, **crop, **functions)
        batch = pipe.batch(1)
        assert all(own.replace("x", "y", 1) in batch for own in names)
        assert_same({usual: batch[own] for own, usual in names.items()}, {own: expected[own] for own in names.values()})
    assert pipe.classes == AGES
    if field.has_classes:
        assert pipe.classes_of("x") == pipe.classes_of("y") == reference.classes


def test_images_have_their_own_transforms_and_sizes_in_both_splits(table):
    chosen = {
        "large": fields.Image(column="photo", image_size=32),
        "small": fields.Image([v2.Resize((6, 10))], [v2.CenterCrop((6, 10))], column="photo"),
        "usual": fields.Image(column="photo"),
    }
    pipe = load(table, chosen, "image_size=16", "data.val_fraction=0.3")
    for own in (pipe, pipe.validation):
        assert [own.batch(0)[name].shape[1:3] for name in chosen] == [(32, 32), (6, 10), (16, 16)]
    with closing(pipe.loader(workers=1)) as loader:
        assert [next(iter(loader))[name].shape[1:] for name in chosen] == [(3, 32, 32), (3, 6, 10), (3, 16, 16)]
    alone = load(table, {"image": chosen["small"]}, "data.val_fraction=0.3").validation
    np.testing.assert_array_equal(pipe.validation.batch(0)["small"], alone.batch(0)["image"])
    assert picture(pipe, pipe.batch(0)).width > 32


def test_each_text_is_what_the_tokenizer_gives(table, tokenizer):
    reference = AutoTokenizer.from_pretrained(tokenizer)
    chosen = {"chosen": fields.Text(tokenizer=reference, max_length=6), "rejected": fields.Text()}
    for more in ([], ["text.bucket=true"]):
        pipe = load(table, chosen, f"text.tokenizer={tokenizer}", *more)
        batch = pickle.loads(pickle.dumps(pipe)).batch(1)
        for name, most in (("chosen", 6), ("rejected", 99)):
            texts = np.take(animals()[name], batch["row_id"]).tolist()
            expected = reference(texts, padding=True, truncation=True, max_length=most)
            assert batch[name].tolist() == expected["input_ids"]
            assert batch[f"{name}_attention_mask"].tolist() == expected["attention_mask"]
    state = pipe.loader().state_dict()  # the tokenizer has been called since
    load(table, chosen, f"text.tokenizer={tokenizer}", *more).restored(state)


def test_the_manuals_config_gives_the_batches_of_the_same_fields_in_python(table, tokenizer):
    (text,) = re.findall(r"```yaml\n(fields:.*?)```", (ROOT / "docs/own-code.md").read_text(), re.DOTALL)
    config = yaml.safe_load(text.replace("distilbert/distilgpt2", str(tokenizer)))
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/own.yaml").write_text(f"# @package _global_\n{yaml.safe_dump(config, sort_keys=False)}")
    pipe = headrace.load(f"data.path={table}", "loader.batch_size=8", "experiment=own", config_dir="conf")
    chosen = {
        "large": fields.Image(column="photo", image_size=256),
        "small": fields.Image([v2.Resize((32, 32))], column="photo"),
        "species": fields.Label(),
        "age": fields.Label(classes=["young", "adult", "old"]),
        **dict.fromkeys(("chosen", "rejected"), fields.Text(tokenizer=tokenizer, max_length=512)),
    }
    assert_same(pipe.batch(2), load(table, chosen).batch(2))
    assert (pipe.classes, pipe.classes_of("age")) == (SPECIES, ["young", "adult", "old"])
    assert (named(pipe, "species"), named(pipe, "age")) == (animals()["species"], animals()["age"])


def test_fields_leave_a_built_in_tasks_arrays_as_they_are(table, tokenizer):
    typed = "task=classify", "data.columns={image: photo, label: species}", "image_size=16"
    more = {"age": fields.Label(), "b": fields.Image(column="photo"), "chosen": fields.Text(tokenizer=tokenizer)}
    pipe, expected = load(table, more, *typed), load(table, {}, *typed).batch(1)
    assert_same({name: pipe.batch(1)[name] for name in expected}, expected)
    assert (pipe.classes, pipe.classes_of("label"), named(pipe, "age")) == (SPECIES, SPECIES, animals()["age"])
    with closing(pipe.loader(workers=1, normalize=False)) as loader:
        assert_are_steps(loader, pipe, range(3))
    with pytest.raises(HeadraceError, match="no field b with classes"):
        pipe.classes_of("b")


def test_a_further_label_is_found_by_its_name_in_every_source_and_split():
    one = labelled("one/0.parquet", [0, 1] * 4, ["yes", "no"], kind=["a"] * 8)
    two = labelled("two/0.parquet", [0, 2] * 4, ["no", "yes", "maybe"], kind=["b"] * 8)
    chosen = {"kind": fields.Label(), "answer": fields.Label(column="label")}
    pipe = load(one, chosen, f"data.val_path={two}", "data.classes=[a,b]")
    assert pipe.classes_of("answer") == ["yes", "no", "maybe"]
    assert (named(pipe, "answer"), named(pipe.validation, "answer")) == (["yes", "no"] * 4, ["no", "maybe"] * 4)
    sources = {"one": {"path": str(one)}, "two": {"path": str(two)}}
    pipe = headrace.load("loader.batch_size=8", data={"sources": sources}, fields=chosen)
    assert named(pipe, "answer") == ["yes", "no"] * 4 + ["no", "maybe"] * 4
    assert_same(pipe.restored(pipe.loader().state_dict()).batch(0), pipe.batch(0))


def test_a_further_labels_classes_are_those_of_the_filtered_rows(table):
    chosen = {"age": fields.Label(), "species": fields.Label()}
    assert load(table, chosen, "data.filter=\"species != 'cat'\"").classes_of("species") == ["dog", "eel"]
    report = describe(load_settings([f"data.path={table}", "loader.batch_size=8", *TYPED_LABELS]))
    assert "Classes of age: 2 (adult, young)" in report


def test_a_snapshot_serves_fields_that_share_a_column(tokenizer, jobs_here):
    # A JPEG would decode at a smaller scale for the small field, and so give other pixels than the stored image.
    table = write(Path("t/0.parquet").absolute(), animals(photo=[encode(pixels(n), "PNG") for n in range(ROWS)]), 8)
    chosen = LABELS | {
        "small": fields.Image([v2.Resize((8, 8))], column="photo"),
        "large": fields.Image([v2.Resize((300, 300))], column="photo"),
        "short": fields.Text(column="chosen", max_length=3),
        "chosen": fields.Text(),
        "rejected": fields.Text(),
    }
    typed = "shuffle.enabled=false", f"text.tokenizer={tokenizer}"
    stored = load(table, chosen, *typed, "snapshot.enabled=true", "snapshot.format=raw", "snapshot.dir=snapshots")
    assert jobs_here
    assert_same(stored.batch(1), load(table, chosen, *typed).batch(1))


def test_a_state_restores_each_fields_classes_when_the_table_has_grown(caplog):
    folder = write(Path("t/0.parquet"), animals()).parent
    before = load(folder, LABELS)
    state = json.loads(json.dumps(before.loader().state_dict()))
    write(folder / "1.parquet", animals(range(30, 32), age=["aged"] * 2))
    now = load(folder, LABELS)
    restored = now.restored(state)
    assert (now.classes_of("age"), restored.classes_of("age")) == (["adult", "aged", "young"], AGES)
    assert "rows and classes have changed" in caplog.text
    assert_same(restored.batch(1), before.batch(1))


def test_under_refresh_each_field_keeps_its_classes():
    folder = write(Path("t/0.parquet"), animals()).parent
    pipe = load(folder, LABELS, "data.refresh=true")
    (folder / "0.parquet").unlink()
    write(folder / "1.parquet", animals(range(8), age=["young"] * 8))
    pipe = pipe.at_epoch(1)
    assert (pipe.classes_of("age"), pipe.batch(3)["age"].tolist()) == (AGES, [1] * 8)
    write(folder / "2.parquet", animals(range(2), age=["aged"] * 2))
    with pytest.raises(HeadraceError, match=r"fields\.age\.column=age has the new label 'aged'"):
        pipe.at_epoch(2)


def test_a_resume_notices_a_change_to_any_field(table, tokenizer):
    began = LABELS | {
        "a": fields.Image(column="photo"),
        "b": fields.Image(column="photo"),
        "chosen": fields.Text(),
        "rejected": fields.Text(),
    }
    typed = "image_size=8", f"text.tokenizer={tokenizer}"
    state = json.loads(json.dumps(load(table, began, *typed).loader().state_dict()))
    load(table, began, *typed).restored(state)
    changes = [
        {"species": fields.Label(classes=SPECIES[::-1])},
        {"age": fields.Label(classes=AGES[::-1])},
        {"age": fields.Label(column="species")},
        {"b": fields.Image(column="photo", image_size=12)},
        {"b": fields.Image([v2.Resize((8, 8))], column="photo")},
        {"rejected": fields.Text(max_length=3)},
        {"rejected": fields.Text(pair="chosen")},
    ]
    swapped = {name: began[name] for name in (*LABELS, "b", "a", "chosen", "rejected")}
    for other in (swapped, *(began | change for change in changes)):
        with pytest.raises(HeadraceError, match="Cannot resume"):
            load(table, other, *typed).restored(state)


def model():
    return torch.nn.Linear(3, 2)


def loss(model, batch):
    scores = model(batch["photo"].float().reshape(len(batch["age"]), -1, 3).mean(1))
    losses = torch.nn.functional.cross_entropy(scores, batch["age"], reduction="none")
    return {"loss": losses, "age": batch["age"], "traits": batch["traits"].sum(1), "tags": batch["tags"][:, -1]}


def test_a_run_and_its_model_keep_each_fields_classes():
    folder = write(Path("t/0.parquet"), animals()).parent
    resize = "{_target_: albumentations.Resize, height: 8, width: 8}"
    typed = [
        *TYPED_LABELS,
        *(f"fields.{name}._target_=headrace.fields.Flags" for name in ("traits", "tags")),
        f"fields.photo={{_target_: headrace.fields.Image, augment: [{resize}]}}",
        f"model._target_={__name__}.model",
        f"task.objective.loss._target_={__name__}.loss",
        "loader.batch_size=8",
    ]
    train_here("whole", *typed, f"data.path={folder}", "train.epochs=2", "schedule=constant")
    train_here("halves", *typed, f"data.path={folder}", "train.epochs=1", "schedule=constant")
    write(folder / "1.parquet", animals(range(30, 32), age=["aged"] * 2))
    train_here("halves", *typed, f"data.path={folder}", "train.epochs=2", "schedule=constant")
    assert same_weights(Path("whole"), Path("halves"))

    def scored(path):
        settings = load_settings([*typed, f"data.path={path}", "model.init_from=halves/model.pt", "run.dir=scores"])
        evaluate(settings, RunDir(settings), launch_here)
        return result(Path("scores"))

    young = animals(range(8), age=["young"] * 8, tags=[["wild"]] * 8, traits=[[1, 1, 1]] * 8)
    metrics = scored(write(Path("young.parquet"), young))
    assert (metrics["val_age"], metrics["val_traits"], metrics["val_tags"]) == (1, 3, 1)
    with pytest.raises(HeadraceError, match="new label 'aged'"):
        scored(folder)


@pytest.mark.parametrize(
    ("chosen", "overrides", "message"),
    [
        (LABELS | {"x": fields.Label(column="specis")}, [], r"fields\.x\.column=specis: there is no column"),
        (LABELS | {"x": fields.Label(column="weight")}, [], r"fields\.x\.column=weight does not hold classes"),
        (LABELS | {"age": fields.Label(classes=["adult", "old"])}, [], r"'young' is not among fields\.age\.classes"),
        ({"chosen": fields.Text(max_length=0)}, [], r"fields\.chosen\.max_length=0"),
        ({"chosen": fields.Text()}, [], r"fields\.chosen\.column=chosen holds text, so it needs a text\.tokenizer"),
        ({"photo": fields.Image([v2.Resize((8, 8))], image_size=9)}, [], r"fields\.photo\.image_size=9 cannot act"),
        ({"photo": fields.Image(max_bad_rows=1)}, [], r"a pipeline has one data\.max_bad_rows"),
        ({"photo": fields.Image()}, ["loader.decode=device"], "which is named `image`"),
        ({"photo": fields.Image(), "age": fields.Label()}, ["batch_mix.mixup=1"], "batch_mix mixes an `image`"),
        ({"x": fields.Label(column="age")}, ["+data.columns.x=species"], r"data\.columns\.x=species cannot act"),
    ],
)
def test_a_mistake_is_named_as_it_was_written(table, chosen, overrides, message):
    with pytest.raises(HeadraceError, match=message):
        load(table, chosen, *overrides)


def test_a_bad_row_names_its_field():
    path = write(Path("t.parquet"), animals(range(8), age=[None, *["young"] * 7]))
    with pytest.raises(HeadraceError, match=r"Bad row 0 of .*: it has no age"):
        load(path, LABELS).batch(0)
