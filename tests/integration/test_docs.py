"""Runs the examples of docs/extending.md, and checks that the manual lists every setting."""

import re
import runpy
import shlex
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest
import yaml

import headrace
from headrace.config.compose import load_settings
from headrace.config.mistakes import setting_names
from tests.support.runs import train_here
from tests.support.tables import ROOT, epoch, photo_table, raw, write

PAGE = (ROOT / "docs/extending.md").read_text()
EXAMPLES = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))


def saved(name):
    Path(name).write_text(EXAMPLES[name])
    return name


def test_a_new_task_in_one_file_learns(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(saved("rotation.py")).absolute().parent)
    typed = shlex.split(re.search(r"headrace train (.*)", PAGE)[1])
    assert train_here(tmp_path, *typed)["val_accuracy"] > 0.8


@pytest.mark.usefixtures("cluster")
@pytest.mark.slow
def test_a_users_own_loop_is_fed():
    finished = runpy.run_path(saved("own_loop.py"), run_name="__main__")
    assert (finished["state"]["step"], finished["loss"] < 1) == (186, True)


@pytest.mark.usefixtures("cluster")
@pytest.mark.release
def test_a_users_own_trainer_is_fed(capsys):
    runpy.run_path(saved("own_trainer.py"), run_name="__main__")
    assert "done" in capsys.readouterr().out


def test_the_examples_of_ones_own_functions_run(table, tmp_path, tokenizer, monkeypatch):
    examples = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", (ROOT / "docs/own-code.md").read_text(), re.DOTALL))

    def batch_of(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments), "loader.batch_size=40"])
        exec(examples[name], names := {"__name__": "__main__"})
        return names["batch"]

    assert batch_of("dataset_to_map.py", f"data.path={table}")["image"].shape == (40, 3, 64, 64)
    assert batch_of("with_fields.py", f"data.path={table}")["brightness"].shape == (40,)
    texts = write(tmp_path / "texts.parquet", {"text": ["a b", "a"] * 20})
    assert batch_of("with_collate.py", tokenizer, f"data.path={texts}").attention_mask.shape[0] == 40
    alpaca = {"instruction": ["w1"] * 80, "input": ["", "w2"] * 40, "output": ["w3 w4"] * 80}
    typed = [f"data.path={write(tmp_path / 'alpaca.parquet', alpaca)}", f"text.tokenizer={tokenizer}"]
    assert batch_of("with_prepare.py", *typed, "text.max_length=6")["input_ids"].shape == (40, 6)


def test_the_loop_that_fetches_ahead_resumes_to_the_same_weights(tmp_path, monkeypatch):
    example = re.search(r"# step_loop.py\n(.*?)```", (ROOT / "docs/loader.md").read_text(), re.DOTALL)[1]
    path = write(tmp_path / "ids.parquet", {"text": [[n, n + 1, n + 2] for n in range(40)]})
    monkeypatch.setattr("sys.argv", ["step_loop.py", f"data.path={path}", "text.max_length=5", "loader.batch_size=2"])
    exec(example.replace("50304", "50"), whole := {})
    exec(example.replace("50304", "50"), resumed := {})
    assert (whole["first"], resumed["first"]) == (0, 20)
    assert whole["model"][1].weight.equal(resumed["model"][1].weight)


def test_examples_that_start_a_process_group_set_their_gpu_and_destroy_it():
    manual = "".join(path.read_text() for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
    examples = [code for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "init_process_group" in code]
    assert examples and all("set_device(" in code and "destroy_process_group()" in code for code in examples)


def test_the_manuals_experiment_files_compose(tmp_path):
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    (tmp_path / "experiment").mkdir()
    for text, name in re.findall(r"```yaml\n(# @package.*?experiment/(\w+).*?)```", manual, re.DOTALL):
        (tmp_path / "experiment" / f"{name}.yaml").write_text(text)
    assert load_settings(["experiment=shop"], config_dir=tmp_path).model.name == "resnet50"
    assert load_settings(["experiment=prices"], config_dir=tmp_path).task.name == "raw"


def test_the_field_and_the_order_that_contributing_adds_work(table):
    names = {"__name__": __name__}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL):
        exec(code, names)
    field = names["Characters"](name="size", column="text", most=3)
    made = field.make(headrace.Rows.of(pa.table({"text": ["ab", "abcd", None]})), None)
    assert (made.arrays["size"][:2].tolist(), made.bad) == ([2, 3], {2: "it has no text"})
    pipe = raw(table, "[id]", "loader.batch_size=40", "shuffle.enabled=true", "shuffle.window_rows=30")
    batcher = replace(pipe.split.batcher, order=names["Backwards"](pipe.split.order))
    backwards = replace(pipe, split=replace(pipe.split, batcher=batcher))
    assert epoch(backwards)["id"].tolist() == epoch(pipe)["id"].tolist()[::-1]


def test_every_setting_is_in_the_manual():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    defaults = yaml.safe_load((ROOT / "conf/config.yaml").read_text())
    assert [key for key in setting_names(defaults) if key not in manual and key != "defaults"] == []


def test_the_api_page_lists_every_public_name_and_its_example_runs():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in headrace.__all__ if f"headrace.{name}" not in page or not hasattr(headrace, name)] == []
    photo_table(Path("photos"))
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["batch"]["image"].shape == (32, 224, 224, 3)


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
                assert anchor in anchors, page.name
