import numpy as np
import pytest

from pipelines.core.errors import HeadraceError
from tests.support.runs import train_here
from tests.support.tables import assert_same, joined, raw, write

JITTER = "task.samples.steps=[{_target_: tests.support.steps.jitter, by: 0.01}]"


@pytest.fixture
def line(tmp_path):
    x = np.linspace(0, 1, 50)
    return write(
        tmp_path / "t.parquet", {"x": [-1, *x[1:]], "y": 3 * x + 1, "items": [[n] * (n % 3) for n in range(50)]}
    )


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
        raw(line, "[x]", JITTER)


def test_own_collation_may_give_any_shapes(line):
    batch = raw(
        line, "[items]", "task.samples.collate={_target_: tests.support.steps.ragged}", "loader.batch_size=4"
    ).batch(1)
    assert (batch["values"].tolist(), batch["lengths"].tolist()) == ([4, 5, 5, 7], [1, 2, 0, 1])


def test_own_model_and_loss_learn(line, tmp_path):
    typed = [f"data.path={line}", "task=raw", "data.keep=[x,y]", JITTER, "data.filter=x >= 0", "data.val_fraction=0.2"]
    typed += ["model._target_=torch.nn.Linear", "model.args={in_features: 1, out_features: 1}", "optimizer=sgd"]
    typed += [
        "task.objective.loss._target_=tests.support.steps.squared_error",
        "loader.batch_size=8",
        "train.epochs=15",
    ]
    found = train_here(tmp_path / "run", *typed)
    assert found["val_absolute_error"] < 0.06
    as_mean = train_here(
        tmp_path / "mean", *typed, "task.objective.loss._target_=tests.support.steps.mean_squared_error"
    )
    assert found["val_rows"] % 8
    assert as_mean["val_loss"] == pytest.approx(found["val_loss"], rel=1e-3)
