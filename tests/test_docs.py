"""Runs the examples of docs/extending.md, and checks that the manual lists every setting."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import yaml

from app.config import _keys, load_settings
from tests.support.runs import train_here
from tests.support.tables import ROOT

PAGE = (ROOT / "docs/extending.md").read_text()
EXAMPLES = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))


def saved(name):
    Path(name).write_text(EXAMPLES[name])
    return name


def test_a_new_task_in_one_file_learns(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(saved("rotation.py")).absolute().parent)
    typed = shlex.split(re.search(r"python -m app.train (.*)", PAGE)[1])
    assert train_here(tmp_path, *typed)["val_accuracy"] > 0.8


@pytest.mark.usefixtures("cluster")
def test_a_users_own_loop_is_fed():
    finished = runpy.run_path(saved("own_loop.py"), run_name="__main__")
    assert (finished["step"], finished["loss"] < 1) == (186, True)


@pytest.mark.usefixtures("cluster")
def test_a_users_own_trainer_is_fed(capsys):
    runpy.run_path(saved("own_trainer.py"), run_name="__main__")
    assert "done" in capsys.readouterr().out


def test_the_manuals_experiment_files_compose(tmp_path):
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    (tmp_path / "experiment").mkdir()
    for text, name in re.findall(r"```yaml\n(# @package.*?experiment/(\w+).*?)```", manual, re.DOTALL):
        (tmp_path / "experiment" / f"{name}.yaml").write_text(text)
    assert load_settings(["experiment=shop"], config_dir=tmp_path).model.name == "resnet50"
    assert load_settings(["experiment=prices"], config_dir=tmp_path).task.name == "raw"


def test_every_setting_is_in_the_manual():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    defaults = yaml.safe_load((ROOT / "conf/config.yaml").read_text())
    assert [key for key in _keys(defaults) if key not in manual and key != "defaults"] == []
