"""Headrace beside a user's modules of the same names, and its layers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from headrace.__main__ import COMMANDS
from tests.support.processes import command
from tests.support.projects import NAMES, write_project
from tests.support.tables import ROOT

LAYOUTS = ["modules", "packages", "folders"]


def python(code, **options):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_library_gives_batches_beside_a_users_project_and_imports_nothing_heavy(layout):
    write_project(layout)
    unwanted = {"ray", "torch", *NAMES}
    code = f"import headrace, sys; print(len(headrace.load().batch(0)['image']), *{unwanted} & set(sys.modules))"
    assert python(code) == ["64"]


@pytest.mark.parametrize("comes_first", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_users_modules_are_never_hidden_wherever_they_are_on_the_path(layout, comes_first, tmp_path):
    write_project(layout, tmp_path)
    inner = [""] if layout == "modules" else [".mine", ".config", ".models.mine"]
    modules = [name + suffix for name in NAMES for suffix in inner]
    path = os.pathsep.join(map(str, [tmp_path, ROOT] if comes_first else [ROOT, tmp_path]))
    code = f"import headrace, importlib; print(*(importlib.import_module(name).OWNER for name in {modules}))"
    assert python(code, env=os.environ | {"PYTHONPATH": path}) == ["user"] * len(modules)


def test_documented_imports_work_beside_folders_of_data_and_of_configs():
    for name in ("train/cats", "conf", "pipelines"):
        Path(name).mkdir(parents=True)
    code = "import headrace; from train.schedules import constant; print(constant.__module__)"
    assert python(code) == ["train.schedules"]


def test_a_users_train_py_is_not_run_by_mistake():
    Path("train.py").write_text("raise RuntimeError")
    assert "batch_size: 64" in command("app.train", "--cfg")


def test_a_users_own_app_train_is_the_one_that_runs():
    Path("app").mkdir()
    Path("app/train.py").write_text("print('mine')")
    assert command("app.train").strip() == "mine"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_script_runs_its_own_command_beside_a_users_project(layout):
    write_project(layout)
    assert "batch_size: 64" in command("headrace", "train", "--cfg")


def test_a_module_that_leaves_no_room_for_the_ray_pipelines_is_named():
    write_project("modules")
    code = "import headrace\ntry: headrace.load().feed()\nexcept headrace.HeadraceError as error: print(error)"
    assert " ".join(python(code)).startswith("Your own `pipelines` hides Headrace's")


def test_the_help_lists_every_command_and_a_typo_gets_a_hint():
    runnable = {path.stem for path in (ROOT / "app").glob("*.py") if '__name__ == "__main__"' in path.read_text()}
    assert runnable == set(COMMANDS)
    assert runnable <= set(command("headrace", "--help").split())
    assert "Did you mean train?" in command("headrace", "trian", status=2)


def lint_imports(folder):
    linter = Path(sys.executable).with_name("lint-imports")
    return subprocess.run([linter, "--no-cache"], cwd=folder, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("module", "imported"),
    [
        (None, None),
        ("headrace/order/plan.py", "headrace.lake.labels"),
        ("headrace/lake/storage.py", "headrace.lake.source"),
        ("train/state/resume.py", "pipelines.cluster.nodes"),
    ],
    ids=["as it is", "upwards", "a cycle in one package", "Ray by way of another module"],
)
def test_imports_run_one_way_even_inside_functions(module, imported, tmp_path):
    for name in ("headrace", *NAMES):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__", "*.parquet"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    if module:
        with (tmp_path / module).open("a") as file:
            file.write(f"\ndef hidden():\n    import {imported}\n")
    done = lint_imports(tmp_path)
    assert (done.returncode, " BROKEN" in done.stdout) == ((1, True) if module else (0, False)), done.stdout
