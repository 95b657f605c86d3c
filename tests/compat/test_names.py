"""What the releases' examples import, and what their documented objects had, is still there."""

import dataclasses
import inspect
import json
import pkgutil
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake

from headrace.config.compose import load_settings
from headrace.lake.storage import Storage
from tests.compat.cases import PINNED

NAMES = json.loads((PINNED / "names.json").read_text())
EXAMPLES = "".join(path.read_text() for path in PINNED.parent.glob("*/examples.txt"))


def test_every_name_that_a_released_example_imports_is_there():
    imports = set(re.findall(r"^ *from ((?:app|headrace|pipelines|train)\b\S*) import (.+)", EXAMPLES, re.MULTILINE))
    assert ("app.config", "load_pipeline") in imports
    for module, names in imports:
        exec(f"from {module} import {names}")


@pytest.mark.parametrize("name", NAMES["members"])
def test_a_documented_object_keeps_its_members_and_their_parameters(name):
    kind = pkgutil.resolve_name(name)
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for member, parameters in NAMES["members"][name].items():
        assert member in fields or hasattr(kind, member), member
        if parameters:
            method = getattr(kind, member)
            if isinstance(method, property):  # an old name, which forwards to the new one
                method = method.fget(kind)
            before = [getattr(method, "renamed_arguments", {}).get(word, word) for word in parameters.split()]
            assert list(inspect.signature(method).parameters)[: len(before)] == before, member


def test_live_files_leaves_out_what_a_delta_table_has_replaced(tmp_path):
    from pipelines.lake.delta import live_files

    for numbers in ([1], [2]):
        write_deltalake(tmp_path, pa.table({"n": numbers, "day": ["a"]}), mode="overwrite", partition_by="day")
    settings = load_settings([f"data.path={tmp_path}"])
    live = live_files(Storage(settings.storage, settings.cache), str(tmp_path), {}, whole_folder=True)
    assert [pq.read_table(tmp_path / name)["n"].to_pylist() for name in live.rows] == [[2]]
    assert live.partitions["day"].to_pylist() == ["a"]
