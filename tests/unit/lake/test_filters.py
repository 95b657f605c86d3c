import datetime
import sqlite3

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.errors import HeadraceError
from headrace.pipeline.pipeline import build_pipeline
from tests.support.tables import column, epoch, raw, write

ROWS = [
    (
        n,
        None if n % 11 == 0 else n // 4,
        None if n % 13 == 0 else ["cat", "Cow", "dog"][n // 20],
        [2023, 2024, None][n % 3],
    )
    for n in range(60)
]


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake")
    for year in (2023, 2024, None):
        ids, scores, names, _ = zip(*(row for row in ROWS if row[3] == year), strict=True)
        columns = {"id": ids, "score": scores, "name": names}
        write(folder / f"year={year or '__HIVE_DEFAULT_PARTITION__'}" / "0.parquet", columns, 4)
    return folder


numbers = st.integers(-1, 16)
comparisons = st.sampled_from(["=", "!=", "<>", "<", "<=", ">", ">="])
simple = st.one_of(
    st.builds("score {} {}".format, comparisons, numbers),
    st.builds("{}.5 {} score".format, numbers, comparisons),
    st.builds("year {} {}".format, comparisons, st.sampled_from([2023, 2024, "'2024'"])),
    st.builds("name {} '{}'".format, comparisons, st.sampled_from(["cat", "Cow", "d"])),
    st.builds("score {}BETWEEN {} AND {}".format, st.sampled_from(["", "NOT "]), numbers, numbers),
    st.builds("score {}IN ({}, {})".format, st.sampled_from(["", "NOT "]), numbers, numbers | st.just("NULL")),
    st.builds("{} IS {}NULL".format, st.sampled_from(["score", "year", "name"]), st.sampled_from(["", "NOT "])),
    st.sampled_from(
        ["name LIKE '_o%'", "name NOT LIKE 'd%'", "lower(name) = 'cow'", "id % 5 = 1", "id - score * 2 > year - 2010"]
    ),
)
conditions = st.recursive(
    simple,
    lambda inner: (
        st.builds("NOT ({})".format, inner)
        | st.builds("({}) {} ({})".format, inner, st.sampled_from(["AND", "OR"]), inner)
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def unfiltered(lake):
    """Composed once, since that takes longer than an example."""
    return raw(lake, "[id]").settings


@given(conditions)
def test_a_filter_keeps_the_rows_that_sqlite_keeps(unfiltered, condition):
    data = unfiltered.data.model_copy(update={"filter": condition})
    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE t (id INT, score INT, name TEXT, year INT)")
    database.executemany("INSERT INTO t VALUES (?, ?, ?, ?)", ROWS)
    expected = [row for (row,) in database.execute(f"SELECT id FROM t WHERE {condition}")]
    try:
        kept = sorted(epoch(build_pipeline(unfiltered.model_copy(update={"data": data}), epochs=1))["id"])
    except HeadraceError as error:
        assert "leaves none" in str(error) or "matches no partition" in str(error)
        kept = []
    assert kept == expected


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("day >= '2024-01-03'", [2, 3]),
        ("day < DATE '2024-01-02'", [0]),
        ("at > '2024-01-01 01:30:00'", [2, 3]),
        ("at >= '2024-01-01T04:00:00+01:00'", [3]),
        ("at < '2024-01-02'", [0, 1, 2, 3]),
        ("score >= 0.7", [2, 3]),
        ("meta.ok", [1, 3]),
        ("meta.ok = false AND `odd name` > 0", [2]),
        ('"odd name" == 1', [1]),
        ("month >= 3", [0, 1, 2, 3]),
        ("month = '03' AND nan != 1", [0, 2, 3]),
        ("id / 2 = 0.5", [1]),
        ("CAST(day AS DATE) >= '2024-01-04' AND year(text_day) = 2024", [3]),
        ("CAST(at AS DATE) = '2024-01-01' AND day(at) = 1 AND meta.ok = 1", [1, 3]),
        ("CAST(score * 3 AS INT) = 1 AND width * width > 1", [1]),
        (f"id IN ({', '.join(map(str, range(3, 3000)))})", [3]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_literals_take_the_type_of_their_column(tmp_path, condition, expected):
    columns = {
        "id": range(4),
        "day": [datetime.date(2024, 1, 1 + n) for n in range(4)],
        "at": pa.array([1704067200 + 3600 * n for n in range(4)], pa.timestamp("s", "-05:00")),
        "score": pa.array([0.1, 0.5, 0.7, 0.9], pa.float32()),
        "meta": [{"ok": n % 2 == 1} for n in range(4)],
        "odd name": range(4),
        "text_day": ["2024-01-31"] * 4,
        "width": pa.array([50_000] * 4, pa.int32()),
        "nan": [np.nan, 1, 2, 3],
    }
    write(tmp_path / "month=03" / "0.parquet", columns, 2)
    assert column(tmp_path, "id", f"data.filter={condition}") == expected


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("score >", "is not an SQL condition"),
        ("1 = 1; DROP TABLE t", "is not an SQL condition|not supported"),
        ("scor > 1", "Did you mean score"),
        ("name = cat", "For the text, write 'cat'"),
        ("score = 'high'", "cannot be applied"),
        ("score + 1", "cannot be applied"),
        ("id IN (SELECT 1)", "not supported"),
        ("year = 1999", "matches no partition.*year is one of: 2023, 2024"),
        ("score > 99", "leaves none of the 60 rows"),
    ],
)
def test_a_faulty_filter_names_itself(lake, condition, message):
    with pytest.raises(HeadraceError, match=f"data.filter=.*({message})"):
        raw(lake, "[id]", f"data.filter={condition}")


def test_pruned_files_are_never_opened_and_steps_are_exact(tmp_path):
    write(tmp_path / "split=train" / "0.parquet", {"id": range(100)}, 7)
    (tmp_path / "split=test").mkdir()
    (tmp_path / "split=test" / "0.parquet").write_text("would fail if opened")
    pipe = raw(
        tmp_path, "[id]", "data.filter=split = 'train' AND id % 3 = 0", "loader.batch_size=8", "loader.drop_last=true"
    )
    assert (pipe.num_rows, pipe.steps_per_epoch) == (34, 4)
    assert pipe.locate(33) == (f"{tmp_path}/split=train/0.parquet", 99)


def test_a_validation_fraction_survives_seeds_filters_and_new_files(tmp_path):
    def split(*overrides):
        pipe = raw(tmp_path, "[id]", "data.val_fraction=0.2", *overrides)
        return set(epoch(pipe)["id"]), set(epoch(pipe.validation)["id"])

    write(tmp_path / "b.parquet", {"id": range(2000)}, 300)
    training, validation = split()
    assert (training | validation, training & validation) == (set(range(2000)), set())
    assert 340 < len(validation) < 460
    write(tmp_path / "a.parquet", {"id": range(2000, 2500)})
    assert split("seed=5", "data.filter=id >= 100")[1] & set(range(2000)) == validation - set(range(100))
