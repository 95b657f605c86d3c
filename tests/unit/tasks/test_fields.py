"""Fields compose into tasks, and what a task promises follows from them."""

import dataclasses
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import headrace
from headrace import FieldSamples, Made, Samples, fields
from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from headrace.tasks.classify import Classify
from tests.support.tables import ROOT, assert_same, encode, photos, pixels, write


class Same(Classify):
    pass


class Overriding(Classify):
    def make(self, rows, keys):
        return super().make(rows, keys)


class Vouching(Overriding):
    is_thread_safe = True

    def collate(self, batch):
        return batch


class Plain(Samples):
    pass


def mirror(image):
    return image[:, ::-1]


class Stereo(FieldSamples):
    fields = {  # noqa: RUF012
        "left": fields.Image([], column="image"),
        "right": fields.Image([mirror], column="image"),
        "kind": fields.Label(column="label"),
    }


def task(name):
    return f"task.samples._target_={__name__}.{name}"


def recipe(path, *overrides):
    return photos(path, *overrides).split.samples.recipe()


@pytest.mark.parametrize(
    ("name", "is_thread_safe", "is_declared"),
    [("Same", True, True), ("Overriding", False, False), ("Vouching", True, False), ("Plain", False, False)],
)
def test_a_subclass_keeps_its_parents_promises_unless_it_overrides_their_code(
    table, caplog, name, is_thread_safe, is_declared
):
    split = photos(table, task(name), "text.max_length=9").split
    assert (split.is_thread_safe, split.has_user_collate) == (is_thread_safe, not is_thread_safe)
    assert split.samples.declares_inputs == split.samples.can_predict == is_declared
    assert ("text.max_length has no effect" in caplog.text) == is_declared


def test_fields_take_their_own_names_columns_and_transforms(table):
    pipe = headrace.load(f"data.path={table}", task("Stereo"))
    batch = pipe.batch(0)
    assert np.array_equal(batch["left"][:, :, ::-1], batch["right"])
    assert (pipe.classes, batch["kind"].tolist()) == ([0, 1, 2, 3], (batch["row_id"] // 30).tolist())
    assert not pipe.split.is_thread_safe and not pipe.split.samples.can_predict
    own = pipe.split.samples.recipe()
    assert (len(own["augment"]), len(own["augment of right"])) == (0, 1)


def test_the_manuals_field_makes_its_array_and_its_argument_is_in_the_recipe(monkeypatch):
    (code,) = re.findall(r"```python\n(# priced\.py.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    Path("priced.py").write_text(code)
    monkeypatch.syspath_prepend(Path.cwd())
    columns = {"image": [encode(pixels(0))] * 9, "label": [0, 1, 0] * 3, "euros": [None, *range(1, 9)]}
    typed = ["task.samples._target_=priced.Priced", "+data.columns.price=euros", "data.max_bad_rows=1"]
    pipe = photos(write(Path("t.parquet"), columns), *typed, "task.samples.offset=2", "shuffle.enabled=false")
    batch = pipe.batch(0)
    np.testing.assert_allclose(batch["price"], np.log(batch["row_id"] + 2), rtol=1e-6)
    assert [row.reason for row in pipe.bad_row_log.bad_rows.values()] == ["its price is null or too small"]
    assert pipe.split.samples.recipe()["fields.price.offset"] == 2
    assert pipe.split.is_thread_safe
    assert_same(pickle.loads(pickle.dumps(pipe)).batch(0), batch)


def test_an_argument_that_no_field_has_is_refused(table):
    with pytest.raises(HeadraceError, match="unexpected keyword argument 'flags'"):
        photos(table, "task.samples.flags=2")


@pytest.mark.parametrize("name", fields.__all__)
def test_a_field_is_frozen_and_declares_only_settings_that_exist(name):
    field, known = getattr(fields, name)(), load_settings([]).model_dump()
    with pytest.raises(dataclasses.FrozenInstanceError):
        field.column = "other"
    for declared in field.settings().values():
        *sections, key = declared.key.split(".")
        assert key in (known[sections[0]] if sections else known)
        assert not declared.matters_if or hasattr(field, declared.matters_if)


@pytest.mark.parametrize("limit", ["data.max_pixels=5000", "data.confine_paths=false"])
def test_what_makes_a_row_bad_is_in_the_recipe_only_if_bad_rows_are_replaced(table, limit):
    assert recipe(table, limit) == recipe(table)
    assert recipe(table, limit, "data.max_bad_rows=1") != recipe(table, "data.max_bad_rows=1")


class WithIds(Classify):
    roles = (*Classify.roles, "number")
    padding = {**Classify.padding, "number": -7}  # noqa: RUF012

    def make(self, rows, keys):
        return super().make(rows, keys) | Made({"number": rows.column(self.columns["number"]).to_numpy()}, {})


def test_a_subclass_of_a_built_in_task_may_add_a_role_and_an_array(table):
    typed = [f"task.samples._target_={__name__}.WithIds", "+data.columns.number=id", "loader.batch_size=50"]
    assert photos(table, *typed, "shuffle.enabled=false").batch(2)["number"][18:22].tolist() == [118, 119, -7, -7]


@dataclasses.dataclass(frozen=True)
class Keyed(fields.Field):
    api_key: str = ""


class WithKey(FieldSamples):
    fields = {"id": Keyed()}  # noqa: RUF012


def test_a_fields_secret_stays_out_of_the_state(table):
    pipe = headrace.load(
        f"data.path={table}", f"task.samples._target_={__name__}.WithKey", "+task.samples.api_key=sesame"
    )
    assert "sesame" not in str(pipe.pins())
