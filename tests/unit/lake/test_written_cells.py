"""A user's function gets each cell as it was written. pyarrow and Hugging Face's `datasets` are the references."""

import json
import random
import uuid
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace
from headrace.errors import HeadraceError
from headrace.lake.saved_index import load_index, save_index
from headrace.samples.written import as_written
from tests.support.tables import column, encode, pixels, raw, write

OBJECTS = [{"a": [1, None, {"b": 2.5}]}, {"other": "é"}, [], "text", 7, True, 2**70]
LEAVES = {
    pa.null(): [None],
    pa.int64(): [0, -1, 2**62 + 1],
    pa.uint8(): [0, 255],
    pa.bool_(): [True, False],
    pa.float32(): [0.5, -2.0],
    pa.string(): ["", "é", '{"a": 1}'],
    pa.binary(): [b"", b"a" * 40_000, b"b" * 40_000],  # which stay a dictionary in the cache
    pa.dictionary(pa.int32(), pa.string()): ["x", "y" * 40_000],
    pa.timestamp("us", "Asia/Tokyo"): [datetime(2024, 2, 29, 23, 1, 2, 3, UTC)],
    pa.date32(): [date(1, 1, 1), date(2030, 5, 6)],
    pa.duration("ms"): [timedelta(seconds=1.5)],
    pa.decimal128(30, 4): [Decimal("12345678901234567890.0001")],
    pa.uuid(): [uuid.UUID(int=1), uuid.UUID(int=2**127)],
    pa.json_(): OBJECTS,
}


def random_type(rng, depth):
    shape = rng.choice(["leaf", "null", "list", "list", "fixed", "struct", "struct", "map"]) if depth else "leaf"
    if shape in ("leaf", "null"):
        return pa.null() if shape == "null" else rng.choice(list(LEAVES))
    if shape == "struct":
        return pa.struct({name: random_type(rng, depth - 1) for name in rng.sample(["a", "b", "c.d", "key"], 3)})
    item = random_type(rng, depth - 1)
    if shape == "map":
        return pa.map_(pa.string(), item)
    return pa.list_(item, 2) if shape == "fixed" else rng.choice([pa.list_, pa.large_list])(item)


def random_cells(rng, kind, count):
    """Returns an array, and the objects that it stands for."""
    if kind in LEAVES:
        cells = [rng.choice([*LEAVES[kind] * 3, None]) for _ in range(count)]
        if kind == pa.json_():
            return pa.array([None if cell is None else json.dumps(cell) for cell in cells], kind), cells
        array = pa.array([getattr(cell, "bytes", cell) for cell in cells], kind)
        return array, array.to_pylist()
    is_null = [rng.random() < 0.15 for _ in range(count)]
    mask = pa.array(is_null, pa.bool_())
    if pa.types.is_struct(kind):
        arrays, columns = zip(*(random_cells(rng, field.type, count) for field in kind), strict=True)
        array = pa.StructArray.from_arrays(arrays, kind.names, mask=mask)
        cells = [dict(zip(kind.names, own, strict=True)) for own in zip(*columns, strict=True)]
    else:
        is_fixed, is_map = pa.types.is_fixed_size_list(kind), pa.types.is_map(kind)
        lengths = [2 if is_fixed else 0 if null else rng.randrange(4) for null in is_null]
        offsets = np.cumsum([0, *lengths]).tolist()
        items, objects = random_cells(rng, kind.item_type if is_map else kind.value_type, offsets[-1])
        cells = [objects[start : start + length] for start, length in zip(offsets, lengths, strict=False)]
        if is_map:
            keys = pa.array([f"k{n}" for length in lengths for n in range(length)], pa.string())
            array = pa.MapArray.from_arrays(offsets, keys, items, mask=mask)
            cells = [{f"k{n}": item for n, item in enumerate(cell)} for cell in cells]
        elif is_fixed:
            array = pa.FixedSizeListArray.from_arrays(items, 2, mask=mask)
        else:
            lists = pa.ListArray if pa.types.is_list(kind) else pa.LargeListArray
            array = lists.from_arrays(offsets, items, mask=mask)
    return array, [None if null else cell for null, cell in zip(is_null, cells, strict=True)]


def collect(samples):
    return {"samples": samples}


def load(path, *overrides, **settings):
    source = [f"data.path={path}"] if path else []
    typed = [*source, "loader.batch_size=16", "loader.drop_last=false", "engine=local", *overrides]
    return headrace.load(*typed, collate=collect, **settings)


def rows_of(pipe):
    """What the function got, in the order of the table."""
    seen = {}
    for batch in map(pipe.batch, range(pipe.steps_per_epoch)):
        seen |= dict(zip(batch["row_id"].tolist(), batch["samples"], strict=True))
    return [seen[row_id] for row_id in sorted(seen) if row_id >= 0]


def assert_rows(ours, theirs):
    """Types count too, which `==` would overlook."""
    assert len(ours) == len(theirs)
    for own, other in zip(ours, theirs, strict=True):
        assert own.keys() == other.keys()
        assert [name for name in own if repr(own[name]) != repr(other[name])] == []


@pytest.mark.parametrize("seed", range(4))
def test_generated_nested_cells_arrive_as_they_were_written(seed):
    rng, expected = random.Random(seed), []
    kinds = {f"c{number}": random_type(rng, 3) for number in range(25)}
    kinds |= {f"leaf{number}": kind for number, kind in enumerate(LEAVES)}
    for file in range(3):
        made = {name: random_cells(rng, kind, 20) for name, kind in kinds.items()}
        if file == seed:  # a writer that infers types gives this to a column without a value
            made["c0"] = pa.nulls(20), [None] * 20
        write(Path(f"t/{file}.parquet"), {name: array for name, (array, _) in made.items()}, rng.choice([7, 20]))
        expected += [{name: cells[row] for name, (_, cells) in made.items()} for row in range(20)]
    assert_rows(rows_of(load("t", *["snapshot.enabled=true"] * (seed == 3))), expected)


def test_large_repeated_cells_with_null_fields_are_read_with_or_without_a_function():
    images = [[{"bytes": bytes([row % 3]) * 50_000, "path": None}] * 2 for row in range(16)]
    write(Path("t/0.parquet"), {"images": images, "nothing": [[None] * 3] * 16})
    assert rows_of(load("t")) == [{"images": own, "nothing": [None] * 3} for own in images]
    assert column("t", "images") == images


def test_structs_that_differ_between_files_are_joined_as_pyarrow_joins_them():
    cells = [
        [{"a": None, "gone": None, "inner": [None, None]}] * 2,
        [{"b": "x", "a": 1, "inner": [{"p": None}] * 3}, None],
        [{"inner": [{"q": [None] * 4, "p": 2.5}], "gone": None}],
    ]
    files = [write(Path(f"t/{n}.parquet"), {"x": [own, None, []]}) for n, own in enumerate(cells)]
    joined = pa.concat_tables(map(pq.read_table, files), promote_options="permissive")
    filled = {"a": None, "gone": None, "inner": None, "b": None}
    inner = [[None, None], [{"p": None, "q": None}] * 3, cells[2][0]["inner"]]
    expected = [[cell and filled | cell | {"inner": inner[n]} for cell in own] for n, own in enumerate(cells)]
    pipe = load("t")
    assert [row["x"] for row in rows_of(pipe)] == [cell for own in expected for cell in (own, None, [])]
    assert pipe.split.index.schema.field("x").type.value_type.names == joined["x"].type.value_type.names


def test_a_table_of_the_datasets_library_gives_what_that_library_gives():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        {
            "tools": datasets.List(datasets.Json()),
            "call": {"name": datasets.Value("string"), "arguments": datasets.Json()},
            "images": datasets.List(datasets.Image(decode=False)),
            "audio": datasets.Audio(decode=False),
            "label": datasets.ClassLabel(names=["no", "yes"]),
            "grid": datasets.Array2D((2, 2), "int16"),
            "frames": datasets.List(datasets.Array3D((None, 1, 2), "float32")),
            "point": datasets.List(datasets.Value("float32"), length=2),
        }
    )
    rows = [
        {
            "tools": OBJECTS[: n % 6],
            "call": {"name": "f", "arguments": OBJECTS[n % 2]},
            "images": [{"bytes": encode(pixels(n)), "path": None}] * (n % 3),
            "label": n % 3 - 1,
            "grid": [[n, 1], [2, 3]],
            "frames": [[[[0.5, n]]] * (1 + n % 2)],
            "point": [n, 0.25],
        }
        for n in range(12)
    ]
    audio = pa.array([{"bytes": b"RIFF", "path": "a.wav"}] * 12, features["audio"].pa_type)  # encoding needs a codec
    rest = datasets.Features({name: own for name, own in features.items() if name != "audio"})
    table = datasets.Dataset.from_list(rows, features=rest).data.table.append_column("audio", audio)
    dataset = datasets.Dataset(table.replace_schema_metadata(), info=datasets.DatasetInfo(features=features))
    dataset.to_parquet("t/0.parquet", batch_size=5)
    assert_rows(rows_of(load("t")), list(dataset))


def test_all_columns_include_those_with_dots_and_those_with_the_names_of_a_batchs_own():
    columns = {"a.b": ["y" * 50_000] * 8, "a": ["x" * 50_000] * 8, "s": [{"t": 1}] * 8, "s.t": [None, 2] * 4}
    columns |= {name: list("abcdefgh") for name in ("valid", "row_id", "source", "x[0]")}
    expected = pq.read_table(write(Path("t/0.parquet"), columns)).to_pylist()
    assert rows_of(load("t")) == rows_of(load("t", "data.keep=[*]", "snapshot.enabled=true")) == expected
    assert rows_of(load(None, "data.sources.one.path=t")) == expected
    assert rows_of(load("t", "data.keep=[valid]")) == [{"valid": own} for own in "abcdefgh"]
    assert column("t", "a") == columns["a"] and column("t", "s.t") == columns["s.t"]
    assert list(raw("t", "[*]").split.keep) == ["a", "s", "source", "x[0]"]
    with pytest.raises(HeadraceError, match="a batch has a valid of its own"):
        headrace.load("data.path=t", "loader.batch_size=8", "data.keep=[valid]", map=dict.copy).batch(0)


@pytest.mark.parametrize(
    "cells",
    [
        pa.array(["1", "{broken", "3"], pa.json_()),
        pa.array([b"1", b"\xff", b"3"]).view(pa.string()),
        pa.array([0, 2**30, 0], pa.date32()),
    ],
)
def test_a_cell_that_cannot_be_read_is_a_bad_row(cells):
    write(Path("t/0.parquet"), {"x": cells})
    with pytest.raises(HeadraceError, match=r"Bad row 1 of .*its x cannot be read"):
        load("t").batch(0)
    pipe = load("t", "data.max_bad_rows=1")
    assert len(rows_of(pipe)) == 2 and len(pipe.bad_row_log.bad_rows) == 1


def test_json_is_parsed_only_for_a_function_and_a_saved_index_remembers_it():
    struct = pa.StructArray.from_arrays([pa.array(['{"a": 1}'], pa.json_())], ["j"])
    write(Path("t/0.parquet"), {"s": struct}, store_schema=False)  # so only parquet's own logical type tells
    pipe = load("t", "data.keep=[s,s.j]")
    assert rows_of(pipe) == [{"s": {"j": {"a": 1}}, "s.j": {"a": 1}}]
    assert column("t", "s.j") == ['{"a": 1}']
    stepped = raw("t", "[s.j]", "task.samples.steps=[{_target_: copy.copy}]")
    assert stepped.batch(0)["s.j"][0] == '{"a": 1}'
    saved = load_index(save_index(pipe.split.index)).schema.field("s.j")
    assert saved.type == pa.large_string() and list(as_written(pa.array(["[1]"]), saved)) == [[1]]


def test_json_in_one_file_and_text_in_another_is_refused_only_for_a_function():
    write(Path("t/a/0.parquet"), {"x": pa.array(["1"], pa.json_())})
    write(Path("t/b/0.parquet"), {"x": ["1"]})
    assert column("t", "x") == ["1", "1"]
    with pytest.raises(HeadraceError, match=r"x holds JSON in .*a/0.parquet but a plain value in .*b/0.parquet"):
        load("t").batch(0)
    with pytest.raises(HeadraceError, match=r"a plain value in data.sources.b but JSON in data.sources.a"):
        load(None, "data.sources.b.path=t/b", "data.sources.a.path=t/a").batch(0)


def test_tensors_are_arrays_even_beside_nulls_and_pairs_that_no_dict_holds_stay_pairs():
    kind = pa.fixed_shape_tensor(pa.int16(), [2, 1])
    tensors = pa.ExtensionArray.from_storage(kind, pa.array([[1, 2], None], kind.storage_type))
    pairs = pa.array([[(1, 2), (1, 3)], [(1, 2)]], pa.map_(pa.int8(), pa.int8()))
    flags = pa.array([1, 0], pa.int8()).cast(pa.bool8())
    first, second = rows_of(load(write(Path("t/0.parquet"), {"x": tensors, "pairs": pairs, "flag": flags})))
    assert (first["x"].dtype, first["x"].tolist(), first["pairs"]) == (np.int16, [[1], [2]], [(1, 2), (1, 3)])
    assert_rows([second], [{"x": None, "pairs": {1: 2}, "flag": False}])
