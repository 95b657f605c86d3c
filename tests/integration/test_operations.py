"""What an operator sees of an unattended run: lines of progress, a file of metrics, denials, and reads."""

import json
import re
from contextlib import closing

import numpy as np
import pytest

from headrace.config.compose import load_settings
from headrace.lake.storage import AccessDenied
from headrace.progress_bar import bar
from tests.support.runs import train_here
from tests.support.tables import raw, write
from train.state.run_dir import RunDir


def test_without_a_terminal_progress_is_timestamped_lines(capsys):
    with bar(10) as progress:
        for _ in range(10):
            progress.update()
        progress.set_postfix_str("loss 1", refresh=False)
    with bar(3, quiet_seconds=60) as progress:
        progress.update(3)
    lines = capsys.readouterr().err.split("\n")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:+-]+ step 0/10 [\d:]+<\?", lines[0])
    assert re.fullmatch(r"\S+ step 10/10 \S+, loss 1", lines[-2]) and "\r" not in "".join(lines)


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_the_metrics_file_goes_on_from_the_checkpoint(table, tmp_path, where, s3):
    folder = tmp_path / "run" if where == "disk" else "s3://lake/with-metrics"
    typed = [f"data.path={table}", "image_size=8", "loader.batch_size=24", "data.val_filter=id >= 96", *s3.overrides]
    typed += ["data.filter=id < 96", "train.epochs=2"]
    run = RunDir(load_settings([f"run.dir={folder}", *typed]))
    train_here(folder, *typed, "train.max_steps=4")
    run.storage.write(f"{run.url}/metrics.jsonl", run.read("metrics.jsonl") + b'{"step": 7, "lost": 1}\n{"ste')
    result = train_here(folder, *typed)
    records = [json.loads(line) for line in run.read("metrics.jsonl").splitlines()]
    assert [record["step"] for record in records if "validation/accuracy" in record] == [4, 8]
    assert {4, 8} <= {record["step"] for record in records if "train/loss" in record}
    assert all(record["version"] == 1 and record["time"] for record in records)
    assert records[-1]["validation/loss"] == result["val_loss"]


class HttpError(Exception):
    code = 401


@pytest.mark.parametrize("error", [OSError("Forbidden: b/lake/o\nno storage.objects.list access"), HttpError()])
def test_a_denial_in_the_words_of_gcsfs_ends_once_new_credentials_have_been_tried(error):
    calls = []

    def refuse(fs, path):
        calls.append(path)
        raise error

    with pytest.raises(AccessDenied):
        RunDir(load_settings()).storage.call("memory://lake/photos", refuse)
    assert len(calls) == 2


def test_with_lanes_two_machines_of_the_local_engine_read_the_table_once(tmp_path, s3, upload, monkeypatch):
    content = np.random.default_rng(0).bytes
    table = write(tmp_path / "lake/0.parquet", {"x": [content(1000) for _ in range(2000)]}, 50, write_statistics=False)
    typed = [*s3.overrides, "cache.disk_bytes=0", "shuffle.lanes=4", "shuffle.window_rows=200", "loader.batch_size=40"]
    pipe, seen = raw(upload(table.parent), "[x]", *typed), []
    s3.reset()
    for rank in "01":
        for name, value in {"RANK": rank, "GROUP_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}.items():
            monkeypatch.setenv(name, value)
        with closing(pipe.loader()) as loader:
            seen += [row for _ in range(2) for batch in loader for row in batch["row_id"].tolist()]
    assert sorted(seen) == sorted([*range(2000)] * 2)
    assert s3.bytes_read() < 1.1 * table.stat().st_size
