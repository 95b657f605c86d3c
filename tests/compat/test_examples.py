"""The release's documented examples, after the upgrade steps that the changelog gives."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from headrace import load
from headrace.config.compose import load_settings
from headrace.config.targets import resolve
from tests.compat.cases import PINNED
from tests.compat.upgrade import upgraded
from tests.support.runs import train_here
from tests.support.tables import photo_table, write

EXAMPLES = upgraded((PINNED / "examples.txt").read_text())
BLOCKS = re.findall(r"^```\w+\n(.*?)^```$", EXAMPLES, re.DOTALL | re.MULTILINE)
COMMANDS = re.findall(r"python -m app\.(?!tune)\w+ (.*)", EXAMPLES.replace("\\\n", ""))


def block(words):
    (found,) = [text for text in BLOCKS if words in text]
    return found


def save(name):
    """Writes the example whose opening comment names this file."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(block(f"# {name}"))
    return name


def test_the_settings_of_every_command_compose():
    assert len(COMMANDS) == 16
    for arguments in COMMANDS:
        if not arguments.startswith("--config-dir"):
            assert load_settings(shlex.split(arguments, comments=True)).task.name


def test_the_task_in_one_file_learns(monkeypatch):
    monkeypatch.syspath_prepend(Path(save("rotation.py")).absolute().parent)
    (arguments,) = [arguments for arguments in COMMANDS if "rotation" in arguments]
    assert train_here("run", *shlex.split(arguments))["val_accuracy"] > 0.8


def test_the_config_files_build_their_pipelines(table):
    for name in ("experiment/shop", "experiment/prices", "augment/mine"):
        save(f"my_conf/{name}.yaml")
    Path("my_conf/my_steps.py").write_text("def speckle(image, rng, amount):\n    return image\n")
    Path("my_conf/my_code.py").write_text(
        "from headrace import BadRow\n"
        "def features(sample, rng):\n    if sample['area'] < 0:\n        raise BadRow('no area')\n    return sample\n"
        "def collate(samples):\n    return {'area': [sample['area'] for sample in samples]}\n"
    )
    shop = load("experiment=shop", "augment=mine", f"data.path={table}", config_dir="my_conf")
    assert (shop.batch(0)["image"].shape, shop.split.samples.facts()["std"]) == ((64, 224, 224, 3), [0.5] * 3)
    prices = write(Path("prices.parquet"), {"area": [-1, *range(1, 64)], "price": range(64)})
    overrides = ["experiment=prices", f"data.path={prices}", "data.max_bad_rows=1"]
    assert load(*overrides, config_dir="my_conf").batch(0)["area"].min() == 1


@pytest.mark.parametrize("path", sorted(PINNED.glob("conf/*/*.yaml")), ids=lambda path: path.stem)
def test_the_shipped_configs_name_the_code_that_todays_name(path):
    group = path.parent.name
    Path("my_conf", group).mkdir(parents=True)
    Path(f"my_conf/{group}/released.yaml").write_text(upgraded(path.read_text()))
    released, today = (load_settings([f"{group}={name}"], config_dir="my_conf") for name in ("released", path.stem))
    for target_of in (lambda s: s.task.samples, lambda s: s.task.objective, lambda s: s.schedule):
        assert resolve(target_of(released), group) is resolve(target_of(today), group)


@pytest.mark.parametrize("words", ["show_batch(48211", "show_epochs(9"])
def test_the_notebooks_that_need_no_cluster_run(words):
    names = {}
    exec(block(words), names)
    assert {"show_batch", "show_epochs"} & names.keys()


@pytest.mark.usefixtures("cluster")
@pytest.mark.slow
def test_the_python_api_runs():
    photo_table(Path("photos"))
    names = {}
    exec(block("pipe.batch(48211, rank=0"), names)
    assert (names["pipe"].num_rows, names["pipe"].classes) == (120, [0, 1, 2, 3])


@pytest.mark.usefixtures("cluster")
@pytest.mark.slow
def test_the_own_loop_is_fed():
    finished = runpy.run_path(save("own_loop.py"), run_name="__main__")
    assert (finished["step"], finished["loss"] < 1) == (186, True)


@pytest.mark.usefixtures("cluster")
@pytest.mark.slow
def test_the_own_trainer_is_fed(capsys):
    runpy.run_path(save("own_trainer.py"), run_name="__main__")
    assert "done" in capsys.readouterr().out


@pytest.mark.usefixtures("cluster")
@pytest.mark.release
def test_the_notebook_that_trains_resumes(capsys):
    names = {}
    exec(block("show_time(account)"), names)
    assert "from step 60" in capsys.readouterr().out
    assert names["account"].seconds["decode"] > 0
