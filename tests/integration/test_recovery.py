"""A run whose folder is damaged or contested, or whose validation fails, loses as little as it can."""

import io
import json
import shutil
import time
import zipfile

import pytest
import torch

from headrace.config.compose import load_settings
from headrace.errors import Damaged, HeadraceError
from headrace.lake import folder_lock
from tests.support.runs import same_weights, train_here
from tests.support.tables import photo_table
from train.state.checkpoints import load_tensors, save_tensors
from train.state.run_dir import RunDir


@pytest.fixture(scope="module")
def typed(table):
    return [f"data.path={table}", "image_size=8", "loader.batch_size=8", "train.checkpoint_every=2", "train.epochs=1"]


@pytest.fixture(scope="module")
def first_steps(typed, tmp_path_factory):
    train_here(folder := tmp_path_factory.mktemp("run"), *typed, "train.max_steps=4")
    return folder


@pytest.fixture
def run(first_steps, tmp_path):
    return shutil.copytree(first_steps, tmp_path / "run")


def flipped(content, place=None):
    place = len(content) // 2 if place is None else place
    return content[:place] + bytes([content[place] ^ 16]) + content[place + 1 :]


def flipped_in_a_member(content):
    """A zip has bytes that nothing reads, such as its dates, and one of those may lie in its middle."""
    member = max(zipfile.ZipFile(io.BytesIO(content)).infolist(), key=lambda own: own.compress_size)
    return flipped(content, member.header_offset + member.compress_size)


def test_a_saved_file_with_any_flipped_bit_is_refused_or_unharmed(tmp_path):
    storage, path, refused = RunDir(load_settings()).storage, tmp_path / "a.pt", 0
    save_tensors(storage, str(path), {"step": 7, "model": torch.arange(9.0)})
    sound = path.read_bytes()
    for place in range(len(sound)):
        path.write_bytes(flipped(sound, place))
        try:
            loaded = load_tensors(storage, str(path), way_out="")
            assert (loaded["step"], loaded["model"].tolist()) == (7, list(range(9)))
        except Damaged:
            refused += 1
    assert refused > len(sound) / 3


@pytest.mark.parametrize("damage", [flipped, lambda content: b""])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(run, typed, tmp_path, caplog, damage):
    last = run / "checkpoints/step-000000004.pt"
    last.write_bytes(damage(last.read_bytes()))
    assert train_here(run, *typed, "train.max_steps=6")["resumed_from_step"] == 2
    assert "step-000000004.pt is damaged" in caplog.text
    assert last.with_suffix(".pt.damaged").exists()
    train_here(tmp_path / "unbroken", *typed, "train.max_steps=6")
    assert same_weights(run, tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("checkpoints/*", flipped),
        ("index/training.npz", flipped_in_a_member),
        ("index/training.npz", lambda content: content[:99]),
        ("run.json", lambda content: content.replace(b"    3\n", b"    7\n")),
        ("run.json", lambda content: content.replace(b"classes", b"clashes")),
        ("run.json", lambda content: b"[1]"),
    ],
)
def test_other_damage_is_named_and_changes_nothing(run, typed, pattern, damage):
    for path in run.glob(pattern):
        path.write_bytes(damage(path.read_bytes()))
    before = {path: path.read_bytes() for path in run.rglob("[!.]*") if path.is_file()}
    with pytest.raises(Damaged, match=f"{path.name} is damaged"):
        train_here(run, *typed)
    assert before == {path: path.read_bytes() for path in run.rglob("[!.]*") if path.is_file()}


def test_a_damaged_line_of_the_bad_rows_is_left_out(run, typed, caplog):
    sound = {"split": "training", "row_id": 1, "file": "a", "row": 1, "reason": "b"}
    (run / "bad_rows.jsonl").write_text(f'{json.dumps(sound)}\n{{"split": "tra')
    assert train_here(run, *typed, "train.max_steps=4")["rows"]["replaced"] == 1
    assert "1 damaged line" in caplog.text


def test_the_lock_comes_before_the_recipe_and_a_refused_run_leaves_no_folder(run, typed, tmp_path):
    with RunDir(load_settings([f"run.dir={run}"])).locked(), pytest.raises(HeadraceError, match="in use"):
        train_here(run, *typed, "seed=9")
    with pytest.raises(HeadraceError, match="does not exist"):
        train_here(tmp_path / "new/run", "data.path=/nowhere")
    assert not (tmp_path / "new").exists()


def test_a_folder_on_s3_is_locked_until_its_holder_ends_or_stands_still(s3, monkeypatch):
    monkeypatch.setattr(folder_lock, "RENEW_SECONDS", 0.2)
    run = RunDir(load_settings(["run.dir=s3://lake/contested", *s3.overrides]))
    with run.locked() as check:
        with pytest.raises(HeadraceError, match="in use by another run"), run.locked():
            pass
        check()
        s3.fs.pipe("lake/contested/.lock/1", b"{}")  # as one that takes over would
        with pytest.raises(HeadraceError, match="taken over"):
            for _ in range(300):
                check()
                time.sleep(0.1)
    monkeypatch.setattr(folder_lock, "EXPIRY_SECONDS", 0.5)
    with run.locked():
        assert s3.fs.find("lake/contested") == ["lake/contested/.lock/2"]
    assert s3.fs.find("lake/contested") == []


def test_an_error_in_validation_loses_no_training(tmp_path):
    table = photo_table(tmp_path / "table", broken={119: b"junk"})
    typed = [f"data.path={table}", "data.filter=id < 96", "data.val_filter=id >= 96", "image_size=8", "train.epochs=1"]
    with pytest.raises(HeadraceError, match="Bad row"):
        train_here(tmp_path / "run", *typed)
    result = train_here(tmp_path / "run", *typed, "data.max_bad_rows=1")
    assert (result["resumed_from_step"], result["steps"], result["val_rows"]) == (1, 1, 23)


def test_a_torch_scheduler_chosen_on_a_resume_starts_at_the_runs_step(run, typed):
    for last_step, gamma in [(6, 0.5), (8, 0.9)]:
        schedule = f"schedule={{_target_: torch.optim.lr_scheduler.ExponentialLR, gamma: {gamma}}}"
        train_here(run, *typed, schedule, f"train.max_steps={last_step}")
        saved = torch.load(run / f"checkpoints/step-{last_step:09}.pt")
        assert saved["optimizer"]["param_groups"][0]["lr"] == pytest.approx(0.001 * gamma**last_step)


class Viewing(torch.nn.Module):
    def __init__(self, num_classes, token=None):
        super().__init__()
        self.convolution, self.head = torch.nn.Conv2d(3, 4, 3), torch.nn.Linear(4 * 6 * 6, num_classes)

    def forward(self, images):
        return self.head(self.convolution(images).view(len(images), -1))


def test_a_model_that_calls_view_trains_and_resumes_and_its_token_is_not_saved(typed, tmp_path):
    typed = [*typed, f"model._target_={__name__}.Viewing", "model.args.token=HUSH", "data.val_fraction=0.2"]
    train_here(tmp_path / "whole", *typed, "logging.tensorboard=true")
    train_here(tmp_path / "parts", *typed, "train.max_steps=3")
    train_here(tmp_path / "parts", *typed)
    assert same_weights(tmp_path / "whole", tmp_path / "parts")
    assert not [path for path in (tmp_path / "parts").rglob("*") if path.is_file() and b"HUSH" in path.read_bytes()]
