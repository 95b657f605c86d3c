import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.tables import ROOT


@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "pictures", "words"),
    [
        ("1-explore", 2, "Rows: 6,000"),
        ("2-augment-and-mix", 5, "Batches will mix poorly"),
        ("3-train-and-resume", 1, "from step 60"),
        ("4-language-model", 0, "Source code: 30.0% of the samples"),
    ],
)
def test_a_notebook_is_stored_clean_and_runs_from_a_fresh_kernel(name, pictures, words):
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    outputs = [
        output for cell in NotebookClient(notebook, timeout=300).execute().cells for output in cell.get("outputs", [])
    ]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == pictures
    assert words in "".join(output.get("text", "") for output in outputs)
