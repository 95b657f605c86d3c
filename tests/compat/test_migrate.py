"""What `headrace.migrate` makes of the releases' files. The tests beside this one resume from them."""

import json
import pkgutil
import re
import shutil
from pathlib import Path

import pytest
import yaml

from headrace import HeadraceError, load_settings, migrate
from tests.compat import cases
from tests.compat.cases import PINNED
from tests.support.runs import train_here

SAVED_CONFIGS = sorted(PINNED.parent.glob("*/*_run/config.yaml"))


def test_every_target_of_the_released_configs_has_a_place_today():
    named = {name for path in PINNED.glob("conf/task/*.yaml") for name in re.findall(r"_: (\w\S+)", path.read_text())}
    assert len(named) == 12
    assert all(isinstance(pkgutil.resolve_name(migrate.current_names(name)), type) for name in named)


def test_a_recipe_gains_what_it_lacks_and_keeps_what_it_has():
    saved = json.loads((PINNED / "sample_run/run.json").read_text())["recipe"]
    own = {"shuffle.lanes": 2, "augment": [{"_target_": "pipelines.tasks.mine.flip"}]}
    found = migrate.recipe(saved | own)
    assert found["task.samples"]["_target_"] == load_settings().task.samples["_target_"]
    assert (found["shuffle.sequences"], found["seed"], {name: found[name] for name in own}) == (False, 0, own)
    assert migrate.recipe(found) == found


def test_a_detector_that_recorded_no_validation_was_stretched():
    saved = {"task": "detect", "classes": ["cap"], "image_size": [32, 48]}
    stretch = {"_target_": "albumentations.Resize", "height": 32, "width": 48}
    assert migrate.model(saved)["validation_transforms"] == [stretch]
    assert migrate.model(saved | {"validation_transforms": []})["validation_transforms"] == []
    assert "validation_transforms" not in migrate.model(saved | {"val_augment": []})


def test_a_snapshot_of_images_is_also_sought_under_the_releases_keys():
    found = migrate.earlier_snapshot_recipes({"data": ["path"], "files": "c0ffee"}, {"files"})
    assert found == [{"data": ["path"]}, {"data": ["path", "confined"]}]
    assert migrate.earlier_snapshot_recipes({"text": 1}, ()) == []


@pytest.mark.parametrize("path", SAVED_CONFIGS, ids=lambda path: f"{path.parts[-3]} {path.parts[-2]}")
def test_a_runs_saved_config_opens_and_takes_the_settings_that_came_later(path):
    settings, saved = load_settings(["train.compile=true"], config_dir=path.parent), yaml.safe_load(path.read_text())
    assert (settings.task, settings.train.compile) == (load_settings().task, True)
    assert (settings.optimizer, settings.run.dir) == (saved["optimizer"], saved["run"]["dir"])


def test_a_run_resumes_under_its_saved_config_and_then_saves_its_task_by_name():
    cases.copy_lake()
    for name in ("snapshots", "snapshot_run"):
        shutil.copytree(PINNED / name, name)
    moved = ["data.path=lake", "snapshot.dir=snapshots", "cache.dir=cache"]
    for start, stop in [(3, 4), (4, 5)]:
        found = train_here("snapshot_run", *moved, f"train.max_steps={stop}", config_dir="snapshot_run")
        assert (found["resumed_from_step"], found["steps"]) == (start, stop)
    task = yaml.safe_load(Path("snapshot_run/config.yaml").read_text())["task"]
    assert (task["name"], task["samples"], task["objective"]) == ("classify", {}, {})


def test_a_users_config_that_names_a_moved_target_is_told_the_new_one():
    with pytest.raises(HeadraceError, match=r"task\.samples\._target_=\S+ has moved\. Write headrace\.tasks\.text"):
        load_settings(["task.samples._target_=pipelines.tasks.text.Text"])


def test_a_search_finds_its_trials_under_the_names_that_the_release_gave():
    from train.workflows.tune import _trial_name

    assert _trial_name({"optimizer.lr": 0.1}, load_settings(["data.path=/lake"]), "table") == "trial-0c71df0d"
