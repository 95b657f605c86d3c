import numpy as np
import pytest

from headrace.errors import HeadraceError
from tests.support.tables import assert_same, joined, raw
from tests.support.user_code import JITTER


def test_own_steps_keep_the_promises(line):
    pipe = raw(line, "[x,y]", JITTER, "data.max_bad_rows=1", "loader.batch_size=8")
    first = pipe.batch(0)
    assert (first.keys(), first["row_id"][:3].tolist()) == ({"row_id", "valid", "features", "y"}, [1, 1, 2])
    for step in (0, 6):
        assert_same(joined(pipe.batch(step, rank, 8) for rank in range(8)), pipe.batch(step))
    assert not np.array_equal(first["features"], pipe.batch(7)["features"])
    with pytest.raises(HeadraceError, match=r"Bad row 0 .* x is negative"):
        raw(line, "[x,y]", JITTER).batch(0)
    with pytest.raises(HeadraceError, match=r"task\.samples\.steps failed on row 1 .* KeyError: 'y'"):
        raw(line, "[x]", JITTER, "data.max_bad_rows=1").batch(0)


def test_own_collation_may_give_any_shapes(line):
    batch = raw(
        line, "[items]", "task.samples.collate={_target_: tests.support.user_code.ragged}", "loader.batch_size=4"
    ).batch(1)
    assert (batch["values"].tolist(), batch["lengths"].tolist()) == ([4, 5, 5, 7], [1, 2, 0, 1])
