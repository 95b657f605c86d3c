"""Follows docs/tutorial.md from top to bottom."""

import re
import shlex
from pathlib import Path

import pytest

from tests.support.processes import command
from tests.support.runs import result
from tests.support.tables import ROOT


@pytest.mark.release
def test_a_folder_of_images_becomes_a_trained_and_resumed_model():
    output = ""
    for language, text in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL):
        if language == "sh":
            output += command(*shlex.split(text))
            continue
        path = Path(re.search(r"^# (\S+\.(py|yaml))$", text, re.MULTILINE)[1])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        if language == "python":
            output += command(path.stem)
    assert Path("batch-0.png").exists()
    assert result(Path("runs/clothes"))["resumed_from_step"] == 100
    assert result(Path("runs/clothes"))["val_accuracy"] == pytest.approx(0.85, abs=0.04)
    assert "Validation on 600 rows" in output
    assert output.endswith("is a trouser\n")
