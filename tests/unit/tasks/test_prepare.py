"""`prepare` gives the batches of a table in which its results were written beforehand."""

import io
import json
import os
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from ray import cloudpickle

import headrace
from headrace import fields
from headrace.config.compose import load_settings
from headrace.errors import BadRow, HeadraceError
from headrace.pipeline.describe import describe
from headrace.pipeline.row_check import find_bad_rows
from tests.support.loaders import arrays
from tests.support.runs import launch_here, train_here
from tests.support.tables import assert_same, encode, epoch, labelled, pixels, write
from tests.support.texts import WORDS, save_tokenizer

ROWS = 40
IDS = ["text.vocab_size=99", "text.pad_id=0", "text.max_length=8"]
PHOTOS = ["image_size=8", "data.val_fraction=0.3"]
SNAPSHOT = ["snapshot.enabled=true", "snapshot.size=16"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    ids = range(ROWS)
    columns = {
        "id": pa.array(ids, pa.int16()),
        "photo": [encode(pixels(n, 16, 20), "PNG") for n in ids],
        "path": [f"{['cat', 'dog', 'eel'][n % 3]}/{n}.png" for n in ids],
        "title": [[5 + n] for n in ids],
        "body": [[6, 7, 8][: 1 + n % 3] for n in ids],
        "meta": [{"score": n / 4, "tags": ["a", "b"][: n % 3]} for n in ids],
    }
    return write(tmp_path_factory.mktemp("prepare") / "0.parquet", columns, 8)


def load(table, *overrides, **settings):
    return headrace.load(f"data.path={table}", "loader.batch_size=4", "engine=local", *overrides, **settings)


def beforehand(table, function):
    rows = [row | function(dict(row)) for row in pq.read_table(table).to_pylist()]
    return write(Path("written/0.parquet").absolute(), pa.Table.from_pylist(rows).to_pydict(), 8)


def assert_same_batches(ours, theirs):
    assert (ours.classes, ours.steps_per_epoch) == (theirs.classes, theirs.steps_per_epoch)
    for step in range(ours.steps_per_epoch + 1):
        assert_same(ours.batch(step), theirs.batch(step))
    if theirs.validation:
        assert_same_batches(ours.validation, theirs.validation)


def as_text(row):
    return {"text": row["title"] + row["body"], "label": row["path"][:3]}


def as_example(row):
    return {"prompt": row["title"], "response": row["body"]}


def as_photo(row):
    return {"image": row["photo"], "label": row["path"].partition("/")[0]}


def as_scored(row):
    return {"image": row["photo"], "label": row["meta"]["score"] or 0}


def as_tagged(row):
    return {"image": row["photo"], "label": row["meta"]["tags"]}


def as_scene(row):
    return {"image": row["photo"], "objects": [{"bbox": [2, 3, 9.5, 8], "kind": tag} for tag in row["meta"]["tags"]]}


def in_place(row):
    row["body"].append(row["id"] + 1)
    row["meta"]["score"] *= 2
    return row


@pytest.mark.parametrize(
    ("function", "overrides"),
    [
        (as_text, ["task=text", *IDS, "text.bucket=true", "cache.disk_bytes=0", "shuffle.window_rows=16"]),
        (as_text, ["task=text", *IDS, "data.classes=[eel,dog,cat]", "sampling.weight=id", "shuffle.lanes=2"]),
        (as_text, ["task=clm", *IDS, "data.val_filter=id < 9", "data.filter=id > 8"]),
        (as_text, ["task=mlm", *IDS, "text.mask_id=1", *SNAPSHOT]),
        (as_example, ["task=sft", *IDS]),
        (as_photo, [*PHOTOS, "batch_mix.mixup=1"]),
        (as_photo, [*PHOTOS, *SNAPSHOT]),
        (as_scored, ["task=regress", *PHOTOS]),
        (as_tagged, ["task=multilabel", *PHOTOS]),
        (as_scene, ["task=detect", "image_size=32", "data.columns={boxes: objects.bbox, label: objects.kind}"]),
        (in_place, ["task=raw", "data.keep=[body,meta.score,path]", "data.lists=padded"]),
    ],
)
def test_batches_are_those_of_a_table_with_the_results(table, function, overrides, jobs_here):
    assert_same_batches(load(table, *overrides, prepare=function), load(beforehand(table, function), *overrides))


def test_a_chat_keeps_a_field_that_only_a_late_row_has(tmp_path, jobs_here):
    template = "{% for m in messages %}{{ m.name }} {{ m.content }} [SEP] {% endfor %}"
    tokenizer = save_tokenizer(tmp_path / "chat", chat_template=template, eos_token="[SEP]")
    path = write(tmp_path / "t/0.parquet", {"instruction": WORDS[:20], "output": WORDS[20:]}, 8)

    def as_chat(row):
        name = {"name": "w0"} if row["output"] == WORDS[-1] else {}
        asked = {"role": "user", "content": row["instruction"]} | name
        return {"messages": [asked, {"role": "assistant", "content": row["output"]}]}

    typed = ["task=sft", f"text.tokenizer={tokenizer}", "text.max_length=8", "+data.columns.messages=messages"]
    assert_same_batches(load(path, *typed, prepare=as_chat), load(beforehand(path, as_chat), *typed))


@pytest.mark.parametrize("form", [Image.open, np.asarray, lambda own: torch.tensor(np.asarray(own)).permute(2, 0, 1)])
def test_an_image_may_be_pillows_or_an_array(table, form, jobs_here):
    def decoded(row):
        image = Image.open(io.BytesIO(row["photo"]))
        return {"photo": row["photo"] if row["id"] % 2 else image if form is Image.open else form(image)}

    given = {"fields": {"photo": fields.Image()}, "image_size": 8}
    assert_same_batches(load(table, prepare=decoded, **given), load(table, **given))


def test_map_gets_what_was_returned_as_it_was(table, jobs_here):
    def rich(row):
        late = {"late": {1: None}} if row["id"] == 3 else {}
        return {
            "picture": Image.open(io.BytesIO(row["photo"])),
            "x": torch.ones(2).bfloat16(),
            "ids": row["body"],
        } | late

    def seen(sample):
        return {"kinds": " ".join(type(own).__name__ for own in sample.values()), "ids": sample["ids"]}

    batch = load(table, "shuffle.enabled=false", "data.keep=[picture,x,ids,l*]", prepare=rich, map=seen).batch(0)
    assert list(batch["kinds"]) == [*["PngImageFile Tensor list"] * 3, "PngImageFile Tensor list dict"]
    assert batch["ids"] == [[6], [6, 7], [6, 7, 8], [6]]


def test_kept_arrays_are_stacked_and_stored_columns_keep_their_form(table, jobs_here):
    def with_arrays(row):
        return {"id": row["id"], "even": torch.full((2, 3), row["id"] / 2), "uneven": np.array(row["body"])}

    for more in ([], SNAPSHOT[:1]):
        batch = load(table, "task=raw", "shuffle.enabled=false", *more, prepare=with_arrays).batch(0)
        assert set(batch) == {"row_id", "valid", "even", "uneven", *pq.read_schema(table).names}
        assert (batch["id"].dtype, batch["even"].dtype, batch["even"].shape) == (np.int16, np.float32, (4, 2, 3))
        assert [own.tolist() for own in batch["uneven"]] == [[6], [6, 7], [6, 7, 8], [6]]


@pytest.mark.parametrize("more", [[], SNAPSHOT[:1]])
def test_map_gets_the_stored_columns_too_with_json_parsed(more, jobs_here):
    stored = {"id": range(4), "a.b": [7] * 4, "info": pa.array(['{"n": 1}', "[2]", '{"n": 3}', "{"], pa.json_())}
    path = write(Path("t/0.parquet").absolute(), stored)

    def mended(row):
        return {"twice": 2 * row["id"]} | ({"info": {"n": "x"}} if row["id"] == 2 else {})

    typed = ["shuffle.enabled=false", "data.max_bad_rows=1", *more]
    pipe = load(path, *typed, prepare=mended, collate=lambda samples: {"samples": samples})
    infos = [{"n": 1}, [2], {"n": "x"}]
    expected = [{"id": n, "a.b": 7, "info": info, "twice": 2 * n} for n, info in enumerate(infos)]
    assert list(pipe.batch(0)["samples"][:3]) == expected
    assert [own.row_id for own in pipe.bad_row_log.bad_rows.values()] == [3]


def test_a_label_that_is_passed_on_keeps_its_names_and_can_be_balanced(jobs_here):
    path = labelled("t.parquet", [0] * 14 + [1] * 2, ["no", "yes"]).absolute()
    typed = ["task=text", *IDS, "sampling.balance=true"]
    assert_same_batches(load(path, *typed, prepare=dict.copy), load(path, *typed))
    assert load(path, *typed, prepare=dict.copy).classes == ["no", "yes"]
    with pytest.raises(HeadraceError, match=r"row 0 of .* changes label, but sampling\.balance acts on the stored"):
        load(path, *typed, prepare=lambda row: {"label": 1 - row["label"]})


def test_sources_may_differ_in_their_columns(table, jobs_here):
    other = write(Path("other/0.parquet").absolute(), {"words": [[9, 9]] * 8, "kind": ["fox"] * 8})

    def either(row):
        return as_text(row) if "title" in row else {"text": row["words"], "label": row["kind"]}

    def mixed(first, second, **settings):
        typed = [f"data.sources.a.path={first}", f"data.sources.b.path={second}", "loader.batch_size=4"]
        return headrace.load(*typed, "task=text", *IDS, "text.bucket=true", **settings)

    written = write(Path("b/0.parquet").absolute(), {"text": [[9, 9]] * 8, "label": ["fox"] * 8})
    assert_same_batches(mixed(table, other, prepare=either), mixed(beforehand(table, either), written))


@pytest.mark.parametrize(
    "task", [["task=clm"], ["task=text", "text.bucket=true"], ["task=mlm", "text.mask_id=1", *SNAPSHOT]]
)
def test_other_code_gets_other_lengths_and_snapshots(table, task, jobs_here):
    for times in (1, 2):

        def repeated(row, times=times):
            return {"text": row["body"] * times if row["id"] % 2 else row["title"], "label": times}

        ours = load(table, *task, *IDS, prepare=repeated)
        assert_same_batches(ours, load(beforehand(table, repeated), *task, *IDS))


@pytest.mark.parametrize("task", [["task=text", "text.bucket=true", *IDS], ["task=clm", *IDS], PHOTOS])
def test_it_runs_only_in_workers_and_a_resume_scans_nothing(table, task, monkeypatch):
    parent = os.getpid()

    def elsewhere(row):
        assert os.getpid() != parent
        return as_text(row) | as_photo(row)

    pipe = load(table, *task, "cache.disk_bytes=0", prepare=elsewhere)
    loader, expected = pipe.loader(workers=1, normalize=False), load(beforehand(table, as_both), *task)
    assert_same(arrays(next(iter(loader))), expected.batch(0))
    state = json.loads(json.dumps(loader.state_dict()))
    loader.close()
    assert cloudpickle.dumps(pipe.splits)

    monkeypatch.setattr("headrace.pipeline.survey._survey", None)
    timeline = type(pipe.timeline).of_state(state, "training")
    resumed = headrace.pipeline.pipeline.resume_pipeline(pipe.settings, timeline, timeline.phases[0], epochs=1)
    assert (resumed.classes, resumed.tables.fingerprints()) == (expected.classes, pipe.tables.fingerprints())
    loader = resumed.loader(workers=1, normalize=False)
    loader.load_state_dict(state)
    assert_same(arrays(next(iter(loader))), expected.batch(1))
    loader.close()


def as_both(row):
    return as_text(row) | as_photo(row)


def flawed(row):
    if row["id"] == 2:
        raise BadRow("it is spam")
    picture = Image.open(io.BytesIO(b"junk" if row["id"] == 11 else row["photo"]))
    return as_text(row) | {"image": picture, "n": row["id"], "x": np.zeros(2)}


@pytest.mark.parametrize(
    "task",
    [["image_size=8"], ["task=clm", *IDS], ["task=raw", "data.keep=[n,x]"], ["task=raw", "data.keep=[n]", SNAPSHOT[0]]],
)
def test_a_refused_or_undecodable_row_is_bad(table, task, jobs_here):
    pipe = load(table, *task, "data.max_bad_rows=2", "shuffle.enabled=false", prepare=flawed)
    batches = [pipe.batch(step) for step in range(pipe.steps_per_epoch)]
    assert not any({2, 11} & set(batch["n"].tolist()) for batch in batches if "n" in batch)
    assert len({tuple(own.dtype for own in batch.values()) for batch in batches}) == 1
    for found in (sorted(pipe.bad_row_log.bad_rows.values()), find_bad_rows(pipe)):
        assert [(own.row_id, own.reason[:22]) for own in found] == [(2, "it is spam"), (11, "a cell of it cannot be")]


def test_a_row_that_crashes_it_is_bad(table):
    def crashing(row):
        return os._exit(3) if row["id"] == 1 else {"n": row["id"]}

    typed = ["task=raw", "shuffle.enabled=false", "data.max_bad_rows=1", "loader.actors=1", "data.filter=id < 4"]
    loader = load(table, *typed, prepare=crashing).loader()
    assert [batch["n"].tolist() for batch in loader] == [[0, 2, 2, 3]]
    loader.close()


@pytest.fixture
def sampled(monkeypatch):
    """Only the first row of each row group is tried at first."""
    monkeypatch.setattr("headrace.pipeline.survey._SAMPLED_ROWS", 5)


@pytest.mark.parametrize(
    ("usual", "late", "cause"),
    [
        ({"x": 1}, {"x": 2.5}, "x does not fit its column: it is double here, but int64"),
        ({"x": 1}, {"x": None}, "x is None here"),
        ({"x": {"a": 1}}, {"x": {"a": 1, "b": 2}}, "x does not fit"),
        ({"x": ["a"]}, {"x": "a"}, "x does not fit"),
        ({"x": np.float32(1)}, {"x": 0.1}, "x does not fit"),
        ({"x": np.zeros(2)}, {"x": np.zeros(3)}, r"its shape is \(3,\)"),
        ({"x": np.zeros(2, int)}, {"x": np.full(2, 0.5)}, "it holds float64"),
        ({"x": 1}, {"x": 1, "y": 2}, "it gives y here"),
        ({"x": 1}, None, "it returned NoneType"),
    ],
)
def test_a_late_value_is_never_cut_to_fit(table, usual, late, cause, jobs_here, sampled):
    pipe = load(table, "task=raw", prepare=lambda row: late if row["id"] == 13 else usual)
    with pytest.raises(HeadraceError, match=rf"prepare failed on row 13 of .*0\.parquet: .*{cause}"):
        epoch(pipe)


def test_a_column_that_the_sample_leaves_empty_is_learned_from_all_rows(table, jobs_here, sampled):
    pipe = load(table, "task=raw", prepare=lambda row: {"x": {13: 1, 14: 2.5}.get(row["id"])})
    assert np.nansum(epoch(pipe)["x"]) == 3.5


def test_so_is_a_part_of_a_column(table, jobs_here, sampled):
    pipe = load(table, "task=raw", prepare=lambda row: {"x": {"id": row["id"], "note": {13: "late"}.get(row["id"])}})
    assert {"id": 13, "note": "late"} in list(epoch(pipe)["x"])


def test_it_may_fill_one_buffer_anew(table, jobs_here):
    buffer = np.zeros(2)

    def refilled(row):
        buffer[:] = row["id"]
        return {"x": buffer}

    made = epoch(load(table, "task=raw", "data.keep=[id,x]", prepare=refilled))
    assert made["x"][:, 0].tolist() == made["id"].tolist()


@pytest.mark.parametrize("more", [[], ["snapshot.enabled=true"]])
def test_nothing_cached_outlives_a_file_that_it_reads(table, tmp_path, more, jobs_here):
    def looked_up(row):
        names = (tmp_path / "names").read_text()
        return {"label": names[row["id"] % 2], "age": names[row["id"] % 3]}

    for names in ("abc", "fed"):
        (tmp_path / "names").write_text(names)
        pipe = load(table, *more, prepare=looked_up, fields={"label": fields.Label(), "age": fields.Label()})
        assert (pipe.classes, pipe.classes_of("age")) == (sorted(names[:2]), sorted(names))
        batch = pipe.batch(0)
        assert [pipe.classes_of("age")[own] for own in batch["age"]] == [names[own % 3] for own in batch["row_id"]]


def as_pair(row):
    labels = {"label": row["path"][:3], "age": "old" if row["id"] == 13 else "young"}
    return {"chosen": row["title"] + row["body"], "rejected": row["body"], **labels}


@pytest.mark.parametrize("more", [[], ["text.bucket=true", "snapshot.enabled=true"]])
def test_several_fields_of_a_kind_read_its_columns_in_every_source(table, more, jobs_here):
    chosen = {"label": fields.Label(), "age": fields.Label(), "chosen": fields.Text(), "rejected": fields.Text()}

    def pipe(path, **settings):
        sources = {"sources": {"a": {"path": str(path)}, "b": {"path": str(path), "filter": "id < 8"}}}
        typed = ["loader.batch_size=8", "engine=local", *IDS, *more]
        return headrace.load(*typed, data=sources, fields=chosen, **settings)

    ours = pipe(table, prepare=as_pair)
    assert ours.classes_of("age") == ["old", "young"]
    assert_same_batches(ours, pipe(beforehand(table, as_pair)))


def test_the_mask_of_a_named_field_may_be_pillows(table, jobs_here):
    def with_mask(row):
        return {"parts": Image.new("L", (20, 16), row["id"] % 3)}

    batch = load(table, prepare=with_mask, fields={"photo": fields.ImageWithMask(mask="parts", image_size=8)}).batch(0)
    assert batch["photo_mask"][:, 4, 4].tolist() == (batch["row_id"] % 3).tolist()


def test_pinned_classes_spare_the_pass_and_stop_at_another_label(table, jobs_here, sampled):
    def relabelled(row):
        return as_text(row) | ({"label": "fox"} if row["id"] == 13 else {})

    pipe = load(table, "task=text", *IDS, "data.classes=[cat,dog,eel]", "data.max_bad_rows=5", prepare=relabelled)
    with pytest.raises(HeadraceError, match=r"row 13 .* its label 'fox' is not among the classes"):
        epoch(pipe)


def with_rng(row, rng):
    return row


@pytest.mark.parametrize(
    ("function", "overrides", "cause"),
    [
        (lambda row: {"x": 1 // (row["id"] - 9)}, [], r"row 9 of .*ZeroDivisionError.*test_prepare\.py"),
        (lambda row: {"x": "a" if row["id"] == 2 else 1}, [], "row 2 of .* it is string here, but int64"),
        (lambda row: {"x": random.random() < 0.2}, [], "two results for x"),
        (lambda row: {"x": np.random.default_rng().random()}, [], "two results for x"),
        (with_rng, [], "gets no `rng`"),
        (lambda row: {"x": Image.new("L", (2, 2))}, [], "it is a Pillow image"),
        (lambda row: {"texts": [1]}, ["task=clm", *IDS], "prepare returns no text.* Did you mean texts"),
        (as_text, ["data.filter=label = 'cat'"], "acts on the stored columns, before prepare"),
        (lambda row: {"id": 1}, ["sampling.weight=id"], "sampling.weight acts on the stored column"),
    ],
)
def test_a_mistake_is_named(table, function, overrides, cause, jobs_here):
    with pytest.raises(HeadraceError, match=cause):
        load(table, "task=raw" if "task=clm" not in overrides else "seed=0", *overrides, prepare=function)


def test_describe_counts_the_prepared_labels(table, jobs_here):
    lines = list(describe(load_settings([f"data.path={table}", "image_size=8", f"prepare={__name__}.as_photo"])))
    assert {"  image: binary", "  cat: 14", "  eel: 13"} <= set(lines)
    assert not any("Not ready" in line for line in lines)


def as_text_unless_spam(row):
    if row["id"] == 2:
        raise BadRow("it is spam")
    return as_text(row)


def test_a_model_is_scored_and_run_through_it(table, tmp_path, jobs_here):
    from train.state.run_dir import RunDir
    from train.workflows.evaluate import evaluate
    from train.workflows.predict import predict

    common, given = [f"data.path={table}", "loader.batch_size=8"], f"prepare={__name__}.as_text"
    small = ["task=text", *IDS, "model.args.width=16", "train.epochs=1", "data.val_fraction=0.3"]
    trained = train_here(tmp_path / "run", *common, *small, given)
    common.append(f"model.init_from={tmp_path}/run/model.pt")
    settings = load_settings([*common, given, "data.val_fraction=0.3", "run.dir=scores"])
    assert evaluate(settings, RunDir(settings), launch_here)["val_loss"] == pytest.approx(trained["val_loss"])

    typed = [*common, "predict.out=out", "data.keep=[path]"]
    with pytest.raises(HeadraceError, match="was trained with prepare="):
        predict(load_settings(typed), lambda event: None, launch_here)
    for _ in range(2):  # the second finds the first's work
        counts = predict(load_settings([*typed, f"{given}_unless_spam"]), lambda event: None, launch_here)
    rows = pq.read_table("out").to_pydict()
    assert (counts, rows["path"][2], rows["error"][2]) == ((ROWS, 1), "eel/2.png", "it is spam")
