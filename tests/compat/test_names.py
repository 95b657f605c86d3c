"""What the releases' manuals showed is still there, after the upgrade steps that the changelog gives."""

import inspect
import json
import pkgutil
import re

import pytest

import headrace
from tests.compat.cases import PINNED
from tests.compat.upgrade import STEPS, upgraded
from tests.support.tables import ROOT

MEMBERS = json.loads((PINNED / "names.json").read_text())["members"]
EXAMPLES = upgraded("".join(path.read_text() for path in PINNED.parent.glob("*/examples.txt")))
SHOWN_METHODS = {
    "pipelines.images.column.ImageColumn": ["make", "recipe", "facts"],
    "pipelines.pipeline.Pipeline": ["batch", "locate", "feed", "dataset"],
    "pipelines.rows.Rows": ["column"],
    "pipelines.tasks.base.Samples": ["make", "recipe", "facts"],
}


def test_every_name_that_a_released_example_imports_is_there():
    imports = set(re.findall(r"^ *from ((?:app|headrace|pipelines|train)\b\S*) import (.+)", EXAMPLES, re.MULTILINE))
    assert {("headrace", "Made, Samples"), ("train.models.vision", "small_cnn")} <= imports
    for module, names in imports:
        exec(f"from {module} import {names}")


@pytest.mark.parametrize(
    "name", ["pipelines.core.errors.HeadraceError", "pipelines.core.errors.BadRow", "train.tasks.base.Objective"]
)
def test_a_name_from_the_manuals_prose_is_where_the_changelog_says(name):
    assert pkgutil.resolve_name(upgraded(name)).__name__ == name.rpartition(".")[2]


@pytest.mark.parametrize("name", SHOWN_METHODS)
def test_a_documented_method_keeps_its_parameters(name):
    kind = getattr(headrace, name.rpartition(".")[2])
    if inspect.isfunction(kind):  # it is called as the class was
        kind = inspect.signature(kind).return_annotation
    for method in SHOWN_METHODS[name]:
        before = MEMBERS[name][method].removesuffix(" objects").split()  # which no manual showed
        assert list(inspect.signature(getattr(kind, method)).parameters)[: len(before)] == before, method


def test_the_changelog_gives_the_steps_that_these_tests_apply():
    rows = (ROOT / "CHANGELOG.md").read_text().splitlines()
    for old, new in STEPS.items():
        assert any(re.search(rf"^\|[^|]*`{re.escape(old)}[^|]*\|[^|]*`{re.escape(new)}", row) for row in rows), old
