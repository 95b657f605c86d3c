"""`map`, `val_map` and `collate` give what a DataLoader gives with the same functions, and `fields` go beside them."""

import io
import json
import os
import pickle
import random
import subprocess
import sys
import time
from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import default_collate
from torchvision.transforms import v2

import headrace
from headrace import fields
from headrace.batching.collation import Uneven, collated
from headrace.errors import HeadraceError
from headrace.loader.device import as_tensors
from headrace.pipeline.row_check import find_bad_rows
from headrace.samples.child import result_in_child
from tests.support.tables import assert_same, encode, epoch, joined, pixels, write

ROWS = 22
Pair = namedtuple("Pair", ["left", "right"])
_opened = {}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    ids = range(ROWS)
    columns = {
        "id": ids,
        "photo": [encode(pixels(n)) for n in ids],
        "kind": [["cat", "dog", "eel"][n % 3] for n in ids],
        "text": [[5 + n, 6, 7][: 1 + n % 3] for n in ids],
        "score": [None if n == 3 else n / 2 for n in ids],
    }
    return write(tmp_path_factory.mktemp("functions") / "0.parquet", columns, 8)


def load(table, *overrides, **settings):
    return headrace.load(f"data.path={table}", "loader.batch_size=8", *overrides, **settings)


def in_order(table, *overrides, **settings):
    return load(table, "shuffle.enabled=false", *overrides, **settings)


def assert_alike(ours, theirs):
    assert isinstance(ours, type(theirs)) or {type(ours), type(theirs)} == {list, tuple}
    if torch.is_tensor(theirs):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    elif hasattr(theirs, "keys"):
        assert list(ours) == list(theirs)
        assert_alike(list(ours.values()), list(theirs.values()))
    elif isinstance(theirs, list | tuple):
        for own, other in zip(ours, theirs, strict=True):
            assert_alike(own, other)
    else:
        assert ours == theirs


def without_ours(batch):
    return {name: value for name, value in batch.items() if name not in ("row_id", "valid")}


def decoded(sample):
    image = v2.functional.pil_to_tensor(Image.open(io.BytesIO(sample["photo"])).resize((8, 8))) / 255
    return {
        "image": image,
        "kind": sample["kind"],
        "more": {"id": sample["id"], "crops": [image[0], image[1].bfloat16()]},
    }


def test_a_map_gives_the_batches_of_a_dataloader(table):
    import pyarrow.parquet as pq

    stock = torch.utils.data.DataLoader(list(map(decoded, pq.read_table(table).to_pylist())), 8)
    assert_alike([without_ours(batch) for batch in in_order(table, map=decoded).loader(workers=2)], list(stock))


# Each leaf makes a sample's value from its number.
LEAVES = [
    *(int, float, str, lambda n: n > 1, lambda n: np.float32(n), lambda n: np.full((2, 0), n, np.int16)),
    *(lambda n: torch.tensor(n), lambda n: torch.full((3, 2), n / 3).T, lambda n: bytes(n)),
]


def nested(inner):
    return (
        st.lists(inner, min_size=1, max_size=3).map(lambda own: lambda n: [make(n) for make in own])
        | st.tuples(inner, inner).map(lambda own: lambda n: Pair(own[0](n), own[1](n)))
        | st.tuples(inner, inner).map(lambda own: lambda n: UserDict(a=own[0](n), b=own[1](n)))
    )


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.recursive(st.sampled_from(LEAVES), nested, max_leaves=5), st.integers(1, 4))
def test_the_default_collation_is_torchs(make, count):
    values = [make(n) for n in range(count)]
    assert_alike(as_tensors({"x": collated(values, "x")}, torch.device("cpu"))["x"], default_collate(values))


def test_images_and_a_columns_lists_stay_lists_and_other_uneven_values_are_named(table):
    def with_pictures(sample):
        return {"text": sample["text"], "pictures": [Image.new("L", (2, 2))] * (sample["id"] % 3)}

    batch = in_order(table, map=with_pictures).batch(0)
    assert batch["text"][:3] == [[5], [6, 6], [7, 6, 7]]
    assert [len(own) for own in batch["pictures"][:3]] == [0, 1, 2]
    for function, cause in [
        (lambda own: {"ids": own["text"]}, "ids is a list of 1 in one sample, and of 3"),
        (lambda own: {"ids": np.array(own["text"])}, r"ids has the shape \(1,\)"),
        (lambda own: {"score": own["score"]}, "score is a number or an array in one sample, and None"),
        (lambda own: {own["kind"]: 1}, "has cat in only some samples"),
        (lambda own: {"valid": 1}, "map gives `valid`"),
        (lambda own: (1, 2), "it returned tuple"),
    ]:
        with pytest.raises(HeadraceError, match=cause):
            in_order(table, map=function).batch(0)


def as_features(samples):
    from transformers import BatchFeature

    ids = [sample.pop("id") for sample in samples]
    labels = [UserDict(boxes=torch.ones(own % 3, 4)) for own in ids]
    odd = {"only_with_0": "yes"} if 0 in ids else {}
    return BatchFeature(
        {"tensor": torch.tensor(ids), "array": np.array(ids), "labels": labels, "count": len(ids), **odd}
    )


def test_a_collates_values_arrive_as_it_made_them(table):
    from pipelines.stream import blocks

    pipe = in_order(table, "data.keep=[id]", collate=as_features)
    batches = list(pipe.loader(workers=1))
    for batch, ids in zip(batches, np.split(np.arange(ROWS), [8, 16]), strict=True):
        expected = as_features([{"id": own} for own in ids.tolist()])
        assert type(batch) is type(expected)
        assert batch["row_id"].tolist() == batch.pop("array").tolist() == expected.pop("array").tolist()
        assert_alike(without_ours(batch), dict(expected))
    built = [blocks.BuiltBatch(pipe.batch(step), []) for step in range(2)]
    for (ours, _), (theirs, _) in zip(blocks.unpack(blocks.pack(None, built, {}))[1], built, strict=True):
        assert (type(ours), list(ours), type(ours["array"])) == (type(theirs), list(theirs), np.ndarray)
        assert_alike([ours["tensor"], ours["labels"]], [theirs["tensor"], theirs["labels"]])


def test_a_collates_own_source_and_bucket_stay_arrays(table):
    pipe = in_order(table, "data.keep=[id]", collate=lambda samples: {"source": np.ones(2), "bucket": np.ones(2)})
    kinds = {name: type(value) for name, value in next(iter(pipe.loader(workers=1))).items()}
    assert kinds == {"source": np.ndarray, "bucket": np.ndarray, "row_id": torch.Tensor, "valid": torch.Tensor}


def noisy(sample, rng):
    return {
        "id": sample["id"],
        "draws": np.array([rng.random(), random.random(), np.random.rand(), torch.rand(1).item()]),
    }


def test_draws_belong_to_the_sample_and_leave_the_callers_generators_alone(table):
    pipe, state = load(table, map=noisy), torch.get_rng_state()
    whole = pipe.batch(1)
    assert torch.equal(state, torch.get_rng_state())
    assert len(np.unique([whole["draws"], pipe.batch(1 + pipe.steps_per_epoch)["draws"]])) == 2 * whole["draws"].size
    assert_same(joined(pipe.batch(1, rank, 4) for rank in range(4)), whole)
    assert_same({name: own.numpy() for name, own in list(pipe.loader(workers=2))[1].items()}, whole)


_python_generator = random.Random(0)


class KeepsGenerators:
    of_the_class = np.random.RandomState(0)

    def __init__(self):
        self.listed, self.late = [np.random.default_rng(0), np.random.default_rng(0)], None

    def __call__(self, _):
        self.late = self.late or torch.Generator().manual_seed(0)
        draws = [own.random() for own in (*self.listed, self.of_the_class, _python_generator)]
        return {"draws": np.array([*draws, torch.rand(1, generator=self.late).item()])}


@pytest.mark.parametrize("key", ["map", "collate", "batch_steps"])
def test_generators_that_a_function_keeps_are_seeded_too(table, key):
    function = KeepsGenerators()
    pipe = load(table, "task=raw", "data.keep=[id]", **{key: [function] if key == "batch_steps" else function})
    draws = [np.asarray(own["draws"]) for rank in (0, 1) for own in pipe.loader(workers=2, rank=rank, world_size=2)]
    assert len(np.unique(draws)) == np.size(draws)
    np.testing.assert_array_equal(pipe.batch(1, 0, 2)["draws"], draws[1])
    state = _python_generator.getstate()
    np.testing.assert_array_equal(pipe.batch(0, 0, 2)["draws"], draws[0])
    assert _python_generator.getstate() == state


def test_a_generator_that_a_transform_keeps_is_seeded_too(table):
    own = np.random.default_rng(0)
    noise = fields.Image([lambda image: own.integers(256, size=(4, 4, 3), dtype=np.uint8)], column="photo")
    pipe = load(table, fields={"image": noise})
    images = [batch["image"] for rank in (0, 1) for batch in pipe.loader("cpu", False, 2, rank, 2)]
    assert len(np.unique(torch.cat(images), axis=0)) == 16
    np.testing.assert_array_equal(pipe.batch(1)["image"], torch.cat(images[1::2]))


@pytest.mark.parametrize("key", ["map", "collate", "batch_steps"])
def test_a_function_may_fill_one_buffer_anew(table, key):
    buffer = torch.zeros(1, dtype=torch.int64)

    def refilled(given):
        buffer[:] = int(np.ravel((given[0] if key == "collate" else given)["id"])[0])
        return {"id": buffer}

    function = {key: [refilled] if key == "batch_steps" else refilled}
    pipe = in_order(table, "task=raw", "data.keep=[id]", "loader.batch_size=1", **function)
    assert [batch["id"].item() for batch in pipe.loader(workers=1)] == list(range(ROWS))


def test_numbers_of_several_types_are_collated_as_torch_would_or_else_exactly():
    for values in ([np.float32(0.5), 0], [torch.tensor([1]), torch.tensor([0.5])]):
        assert_alike(torch.from_numpy(collated(values, "x")), default_collate(values))
    assert collated([2**63 + 1, 1], "x").tolist() == [2**63 + 1, 1]
    with pytest.raises(Uneven, match="needs uint64"):
        collated([2**63 + 1, -1], "x")


def test_a_result_that_cannot_be_pickled_is_named(table):
    with pytest.raises(HeadraceError, match=r"cannot leave its worker: cannot pickle 'generator'"):
        list(load(table, collate=lambda samples: {"x": (own for own in samples)}).loader(workers=1))


def test_trying_a_function_leaves_an_open_files_offset_alone(table):
    with table.open("rb", buffering=0) as file:
        file.seek(1)
        assert result_in_child(lambda: file.read(3)) == file.read(3) == b"AR1"


def test_workers_have_their_own_offsets_in_a_file_that_was_open_before_them(table, tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(ROWS)))
    with (tmp_path / "bytes").open("rb", buffering=0) as file:

        def read(row):
            file.seek(row["id"])
            time.sleep(0.005)  # in which the other worker seeks
            return row | {"read": ord(file.read(1))}

        for batch in load(table, "data.keep=[id]", "loader.ticket_steps=1", map=read).loader(workers=2):
            assert torch.equal(batch["read"], batch["id"])


def test_a_library_that_the_function_imports_is_seeded_too(table):
    script = f"""
import headrace
def draw(sample):
    import torch
    return {{"draw": torch.rand(1)}}
pipe = headrace.load("data.path={table}", "loader.batch_size=2", map=draw)
assert (pipe.batch(0)["draw"] == pipe.batch(0)["draw"]).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_validation_takes_val_map_or_else_map(table):
    def marked(value):
        return lambda sample: {"mark": value}

    both = load(table, "data.val_fraction=0.3", map=marked(1), val_map=marked(2))
    assert (both.batch(0)["mark"][0], both.validation.batch(0)["mark"][0]) == (1, 2)
    assert load(table, "data.val_fraction=0.3", map=marked(1)).validation.batch(0)["mark"][0] == 1


def test_the_dict_holds_the_fields_and_kept_columns_or_else_all_columns(table):
    def seen(*overrides, **settings):
        return load(table, *overrides, collate=lambda samples: {"sample": samples[0]}, **settings).batch(0)["sample"]

    assert list(seen()) == ["id", "photo", "kind", "text", "score"]
    assert type(seen()["id"]) is int
    assert list(seen("data.keep=[id]")) == ["id"]
    assert list(seen(fields={"kind": fields.Label()})) == ["kind"]
    of_task = seen("task=classify", "image_size=8", "data.columns={image: photo, label: kind}", "data.keep=[id]")
    assert {name: np.shape(value) for name, value in of_task.items()} == {"id": (), "label": (), "image": (8, 8, 3)}


def shifted(sample, by):
    return {"id": sample["id"] + by}


def test_a_config_names_functions_and_fields(table):
    pipe = in_order(table, f"map={{_target_: {__name__}.shifted, by: 2}}", f"collate={__name__}.as_features")
    assert (pipe.settings.task.name, pipe.batch(0)["array"][0]) == ("raw", 2)
    typed = ["fields.y._target_=headrace.fields.Label", "fields.y.column=kind"]
    assert_same(load(table, *typed).batch(0), load(table, fields={"y": fields.Label(column="kind")}).batch(0))
    assert headrace.load_settings(["task=classify", f"map={__name__}.noisy"]).task.name == "classify"
    for wrong, cause in [
        ({"map": [noisy]}, "one function"),
        ({"map": UserDict}, "class"),
        ({"fields": {"a": 1}}, "a field"),
    ]:
        with pytest.raises(HeadraceError, match=cause):
            load(table, **wrong)


def test_an_error_names_the_row_and_the_line(table):
    with pytest.raises(HeadraceError, match=rf"map failed on row 5 of .*0.parquet: ZeroDiv.*line \d+ of {__file__}"):
        list(in_order(table, map=lambda own: {"x": 1 / (own["id"] - 5)}).loader(workers=1))
    with pytest.raises(HeadraceError, match=r"collate failed on the batch that begins with row 8 of .*KeyError"):
        in_order(table, collate=lambda samples: samples[0]["none"]).batch(1)
    with pytest.raises(HeadraceError, match=r"collate failed on row 5 of .*ZeroDiv"):
        in_order(table, collate=lambda samples: {"x": [1 / (own["id"] - 5) for own in samples]}).batch(0)
    with pytest.raises(HeadraceError, match=r"map failed on row 0 of .*SystemExit: 3"):
        list(in_order(table, map=lambda _: sys.exit(3)).loader(workers=1))


def opened(sample):
    return {"image": Image.open(io.BytesIO(sample["cell"]))}


def measured(samples):
    return {"sums": [np.sum(own["image"]) for own in samples]}


@pytest.mark.parametrize(
    "functions",
    [{"map": opened}, {"map": opened, "collate": measured}, {"collate": lambda own: measured(map(opened, own))}],
    ids=["never decoded", "opened in map", "opened in collate"],
)
def test_an_image_that_fails_only_after_map_is_a_bad_row_too(tmp_path, functions, jobs_here):
    cells = [encode(pixels(n))[: 700 if n in (0, 5) else None] for n in range(10)]
    path = write(tmp_path / "0.parquet", {"cell": cells})
    with pytest.raises(HeadraceError, match=r"Bad row 0 of .*cannot be decoded"):
        in_order(path, **functions).batch(0)
    pipe = in_order(path, "data.max_bad_rows=2", "engine=local", **functions)
    row_ids = [batch["row_id"].tolist() for batch in pipe.loader(workers=1, pad=True)]
    assert row_ids == [[1, 1, 2, 3, 4, 6, 6, 7], [8, 9, *[-1] * 6]]
    assert [own.row for own in find_bad_rows(pipe)] == [0, 5]


@pytest.mark.parametrize(
    ("decode", "good", "damaged"),
    [
        (lambda cell: Image.open(io.BytesIO(cell)).load(), encode(pixels(0)), b"not an image"),
        (lambda cell: Image.open(io.BytesIO(cell)).load(), encode(pixels(0)), encode(pixels(0))[:700]),
        (json.loads, b"1", b"{"),
    ],
    ids=["no image", "cut short", "json"],
)
def test_a_cell_that_cannot_be_decoded_is_a_bad_row(tmp_path, decode, good, damaged):
    def checked(sample):
        decode(sample["cell"])
        return {"id": sample["id"]}

    path = write(tmp_path / "0.parquet", {"id": range(8), "cell": [good, damaged, *[good] * 6]})
    with pytest.raises(HeadraceError, match=r"Bad row 1 of .*cannot be decoded"):
        in_order(path, map=checked).batch(0)
    pipe = in_order(
        path,
        "data.max_bad_rows=1",
        f"data.val_path={write(tmp_path / 'v/0.parquet', {'id': [0, 1], 'cell': [damaged, good]})}",
        map=checked,
    )
    assert pipe.batch(0)["id"].tolist() == [0, 2, 2, 3, 4, 5, 6, 7]
    assert [batch["id"].tolist() for batch in pipe.validation.loader(workers=1)] == [[1]]


def note_process(value):
    _opened["by"] = os.getpid()
    return value


@pytest.mark.parametrize("key", ["map", "steps", "augment", "batch_steps"])
def test_no_function_runs_in_the_process_that_forks_the_workers(table, key):
    _opened.clear()
    settings = {
        "map": {"map": note_process},
        "steps": {"task": {"samples": {"steps": [{"_target_": f"{__name__}.note_process"}]}}},
        "augment": {"fields": {"photo": fields.Image([lambda image: note_process(image)])}},
        "batch_steps": {"batch_steps": [note_process]},
    }[key]
    assert len(list(in_order(table, "task=raw", "data.keep=[id]", **settings).loader(workers=1, pad=True))) == 3
    assert not _opened


def test_no_function_sees_a_none_that_padding_made(table):
    def shouted(batch):
        return batch | {"kind": [kind.upper() for kind in batch["kind"]]}

    of_samples = in_order(table, collate=lambda samples: shouted({"kind": [own["kind"] for own in samples]}))
    for pipe in (of_samples, in_order(table, "task=raw", "data.keep=[kind]", batch_steps=[shouted])):
        assert list(pipe.batch(2)["kind"][-3:]) == ["CAT", "CAT", "CAT"]
        assert (last := list(pipe.loader(rank=3, world_size=4, workers=1))[-1])["valid"].tolist() == [False, False]
        assert list(last["kind"]) == ["CAT", "CAT"]


def test_a_rank_without_a_real_row_gets_one_that_a_loss_can_take(table):
    pipe = load(table, "task=text", "text.vocab_size=50", "data.columns.label=kind", "data.val_filter=id < 1")
    (batch,) = pipe.validation.loader(rank=1, world_size=2)
    assert {name: value.tolist() for name, value in batch.items()} == {
        "row_id": [-1], "valid": [False], "label": [0], "input_ids": [[5]], "attention_mask": [[1]],
    }  # fmt: skip


def test_fields_give_a_function_the_tasks_images_and_classes(table):
    transforms = [v2.RandomResizedCrop(8), v2.RandomHorizontalFlip()]
    task = load(table, "data.columns={image: photo, label: kind}", augment=transforms)
    chosen = {"image": fields.Image(transforms, column="photo"), "label": fields.Label(column="kind")}
    for functions in ({}, {"map": dict.copy}):
        pipe = load(table, fields=chosen, **functions)
        assert pipe.classes == ["cat", "dog", "eel"]
        assert_same(pipe.batch(1), task.batch(1))
        assert_alike(next(iter(pipe.loader()))["image"], next(iter(task.loader()))["image"])
    assert_same(pickle.loads(pickle.dumps(load(table, fields=chosen))).batch(1), task.batch(1))


def test_each_image_field_has_its_own_draws_and_normalisation(table):
    crop, to_floats = v2.RandomCrop(8), v2.ToDtype(torch.float32, scale=True)
    two = {"a": fields.Image([crop], column="photo"), "b": fields.Image([crop, to_floats], column="photo")}
    pipe = load(table, fields=two)
    stored, batch = pipe.batch(0), next(iter(pipe.loader()))
    assert (stored["a"] != stored["b"]).any()
    torch.testing.assert_close(batch["b"], torch.tensor(stored["b"]).permute(0, 3, 1, 2) / 255)
    assert batch["a"].min() < 0
    with pytest.raises(HeadraceError, match="`b` end by making floats, but collate"):
        load(table, fields=two, collate=default_collate).batch(0)


def test_a_map_gets_each_text_without_padding_and_the_batch_is_padded_again(table):
    overrides = "task=text", "text.vocab_size=50", "text.pad_id=1", "data.columns.label=kind"
    batch = in_order(table, *overrides, map=lambda own: own | {"length": len(own["input_ids"])}).batch(0)
    assert batch.pop("length").tolist() == [1, 2, 3, 1, 2, 3, 1, 2]
    assert_same(batch, in_order(table, *overrides).batch(0))


def test_packed_and_mixed_samples_are_mapped_too(table):
    packed = "task=clm", "text.max_length=4", "text.eos_id=1"
    pipe = load(table, *packed, map=lambda own: {"x": own["input_ids"][:-1], "y": own["input_ids"][1:]})
    assert_same({"y": pipe.batch(0)["y"]}, {"y": load(table, *packed).batch(0)["input_ids"][:, 1:]})
    mixed = "task=classify", "data.columns={image: photo, label: kind}", "image_size=8", "batch_mix.mixup=1"
    assert_same(load(table, *mixed, map=dict.copy).batch(0), load(table, *mixed).batch(0))


class Parity(headrace.Samples):
    roles, padding = ("id",), {"parity": 0}

    def make(self, rows, keys):
        return headrace.Made({"parity": rows.column("id").to_numpy() % 2}, {})


def test_fields_join_a_task_that_is_written_by_hand(table):
    own = "task.name=parity", f"task.samples._target_={__name__}.Parity", "+data.columns.id=id"
    pipe = in_order(table, *own, fields={"kind": fields.Label()})
    made = epoch(pickle.loads(pickle.dumps(pipe)))
    assert (made["parity"].tolist(), made["kind"].tolist()) == ([0, 1] * 11, ([0, 1, 2] * 8)[:ROWS])


def test_a_resume_notices_another_function_or_field(table):
    @dataclass(frozen=True)
    class Same(fields.Field):
        def make(self, rows, keys):
            return headrace.Made({self.name: rows.column(self.column).to_numpy()}, {})

    def pipe(by=1, side=8, **more):
        chosen = {"photo": fields.Image([v2.Resize((side, side))]), "id": Same(), **more}
        return load(table, map=lambda sample: shifted(sample, by), fields=chosen)

    state = json.loads(json.dumps(pipe().loader().state_dict()))
    pipe().restored(state)
    for other in (pipe(by=2), pipe(side=4), pipe(kind=fields.Label()), load(table, "task=raw", "data.keep=[id]")):
        with pytest.raises(HeadraceError, match="Cannot resume"):
            other.restored(state)
