"""Runs the training loop on the README's first screen."""

import re
import runpy
from pathlib import Path

import torch

from tests.support.tables import ROOT


def test_the_first_script_learns_the_sample_as_pasted_into_an_empty_folder(capsys):
    script = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    Path("pasted.py").write_text(script)
    torch.manual_seed(0)
    runpy.run_path("pasted.py", run_name="__main__")["loader"].close()
    assert float(re.search(r"validation accuracy: (\S+)", capsys.readouterr().out)[1]) > 0.75
