"""The loader in a user's own script: the examples of docs/loader.md, and the ways in which a script may end."""

import json
import math
import os
import re
import signal
import zlib
from itertools import chain
from pathlib import Path

import psutil
import pytest
import torch

import headrace
from tests.support.processes import TORCHRUN, alive, command, start, wait_until
from tests.support.tables import ROOT, write
from tests.support.texts import save_tiny_model, sentences

PAGES = "".join((ROOT / "docs" / page).read_text() for page in ("loader.md", "frameworks.md", "hugging-face.md"))
EXAMPLES = dict(re.findall(r"```python\n# (\S+)\.py\n(.*?)```", PAGES, re.DOTALL))
STEPS, KILLED_AT, SAVED_AT = 39, 24, 20  # in three epochs of 13


@pytest.fixture
def typed(table):
    """109 training rows, and 11 validation rows, of which a second rank gets none in the last batch."""
    rows = ["data.filter=id < 54 or id >= 65", "data.val_filter=id >= 54 and id < 65"]
    return [f"data.path={table}", *rows, "image_size=16", "loader.batch_size=8"]


def recorded(split, ranks):
    """For each step, the digests of the images that reached the model on all ranks."""
    by_rank = [map(json.loads, Path(f"{split}-{rank}.jsonl").read_text().splitlines()) for rank in range(ranks)]
    return [list(chain(*parts)) for parts in zip(*by_rank, strict=False)]


def run(example, typed, *, ranks, kill_at=-1):
    """Returns its output, and what its model was trained on."""
    for record in Path().glob("*.jsonl"):
        record.unlink()
    Path(f"{example}.py").write_text(f"import tests.support.recorder\n{EXAMPLES[example]}")
    env = os.environ | {"KILL_AT": str(kill_at), "ACCELERATE_USE_CPU": "1", "CUDA_VISIBLE_DEVICES": ""}
    launcher = [*TORCHRUN, f"--nproc-per-node={ranks}", f"{example}.py"]
    output = command(*launcher, *typed, env=env | {"GLOO_SOCKET_IFNAME": "lo"}, status=int(kill_at >= 0))
    return output, recorded("training", ranks)


def expected(typed):
    loader = headrace.load(*typed).loader()
    steps = [[zlib.crc32(image.numpy()) for image in batch["image"]] for _ in range(3) for batch in loader]
    assert len({str(step) for step in steps}) == len(steps) == STEPS, "every epoch must be different"
    return steps


@pytest.mark.parametrize(
    ("example", "ranks_before", "ranks_after", "ending"),
    [
        ("plain_loop", 1, 1, r"\d+ of 11 right"),
        ("ddp_loop", 2, 1, r"\d+ of 11 right"),
        ("lightning_loop", 2, 2, r"accuracy (\d\.\d{4})"),
        pytest.param("accelerate_loop", 2, 1, r"accuracy (\d\.\d{4})", marks=pytest.mark.release),
        pytest.param("fabric_loop", 2, 2, r"accuracy (\d\.\d{4})", marks=pytest.mark.release),
        ("trainer_loop", 2, 2, r"'eval_rows': 11\b"),
        pytest.param("trainer_loop", 1, 2, r"'eval_rows': 11\b", marks=pytest.mark.release),
    ],
)
def test_an_example_is_killed_and_resumes_in_mid_epoch(typed, example, ranks_before, ranks_after, ending):
    steps = expected(typed)
    assert run(example, typed, ranks=ranks_before, kill_at=KILLED_AT)[1] == steps[:KILLED_AT]
    output, resumed = run(example, typed, ranks=ranks_after)
    assert resumed == steps[SAVED_AT:], output
    found = re.search(ending, output)
    assert found, output
    for accuracy in found.groups():  # over 11 rows, and not over 16 with the padding
        assert accuracy in {f"{right / 11:.4f}" for right in range(12)}
    validated = [digest for step in recorded("validation", ranks_after)[-2:] for digest in step]
    batches = headrace.load(*typed).validation.loader()
    rows = [zlib.crc32(image.numpy()) for batch in batches for image in batch["image"][batch["valid"]]]
    assert [validated.count(row) for row in rows] == [1] * 11


@pytest.mark.release
def test_the_plain_loop_is_sharded_by_torchrun_alone(typed):
    example = EXAMPLES["plain_loop"]
    with pytest.MonkeyPatch.context() as patch:  # its ranks never meet, so both would write the one checkpoint
        patch.setitem(EXAMPLES, "plain_loop", example.replace("loader.step % 10 == 0", "False"))
        assert run("plain_loop", typed, ranks=2)[1] == expected(typed)


ENDLESS = """
import pathlib, headrace
loader = headrace.load(augment=[lambda image: image // 2]).loader(workers=2)
while True:
    for batch in loader:
        pathlib.Path("running").touch()
"""


@pytest.mark.faults
@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL)])
def test_a_script_with_no_main_guard_leaves_nothing_behind(send, number):
    Path("endless.py").write_text(ENDLESS)
    shared_memory, process = set(Path("/dev/shm").iterdir()), start("endless")
    wait_until(Path("running").exists, process)
    workers = psutil.Process(process.pid).children(recursive=True)
    send(process.pid, number)
    output = process.communicate(timeout=30)[0]
    wait_until(lambda: not alive(workers), seconds=10)
    assert (len(workers), process.returncode) == (2, -number)
    assert output.count("Traceback") == (number == signal.SIGINT)
    assert set(Path("/dev/shm").iterdir()) <= shared_memory


def test_a_notebook_feeds_its_own_function_to_the_workers_and_imports_no_ray():
    import nbclient
    import nbformat

    cells = [
        "import sys, headrace\ndef darken(image):\n    return image // 4",
        "loader = headrace.load(augment=[darken]).loader(normalize=False)",
        "print(max(int(batch['image'].max()) for batch in loader), loader.step, 'ray' in sys.modules)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, timeout=120)
    assert notebook.cells[-1].outputs[-1].text == "63 93 False\n"


def test_the_fsdp_example_resumes_on_one_rank_to_the_losses_of_two(tmp_path):
    import transformers

    example = re.search(r"```python\n(# fsdp_loop.*?)```", (ROOT / "docs/language-models.md").read_text(), re.DOTALL)[1]
    Path("fsdp_loop.py").write_text(example)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.from_pretrained(model := save_tiny_model(tmp_path / "m", "llama", **sizes))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model)
    typed = [
        model,
        f"data.path={write(tmp_path / 't.parquet', sentences(130))}",
        "text.max_length=16",
        "loader.batch_size=4",
    ]

    def losses(ranks):
        env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        output = command(*TORCHRUN, f"--nproc-per-node={ranks}", "fsdp_loop.py", *typed, env=env)
        return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", output)}

    whole = losses(2)
    torch.save(torch.load("loader.pt") | {"step": 10}, "loader.pt")
    assert list(whole) == [10, 20, 30]
    assert losses(1) == pytest.approx({20: whole[20], 30: whole[30]}, abs=2e-4)


@pytest.mark.release
def test_the_sft_example_trains_and_evaluates(tmp_path):
    import transformers

    Path("sft_loop.py").write_text(EXAMPLES["sft_loop"])
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.from_pretrained(model := save_tiny_model(tmp_path / "m", "llama", **sizes))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model)
    texts = sentences(60)["text"]
    path = write(tmp_path / "t.parquet", {"prompt": texts, "response": texts[::-1]})
    typed = [model, f"data.path={path}", "data.val_fraction=0.3", "text.max_length=64", "loader.batch_size=4"]
    output = command("sft_loop", *typed, env=os.environ | {"CI": "1", "CUDA_VISIBLE_DEVICES": ""})
    found = re.search(r"'eval_loss': ([\d.]+),.*'eval_mean_token_accuracy'", output)
    assert found, output
    assert float(found[1]) == pytest.approx(math.log(config.vocab_size), rel=0.1)  # it has hardly learnt


EVALUATES = """
import sys, torch, transformers, headrace
from headrace.loader.huggingface import Trainer

transformers.set_seed(0)
config = transformers.AutoConfig.from_pretrained(sys.argv[1], initializer_range=1.0)
model, pipe = transformers.AutoModelForCausalLM.from_config(config).eval(), headrace.load(*sys.argv[2:])
batches = list(pipe.validation.loader(rank=0, world_size=1, pad=True))
assert 0 < batches[-1]["valid"].sum() < 4, "the second rank must have only padding"
inputs = {name: torch.cat([batch[name] for batch in batches]) for name in ("input_ids", "position_ids", "labels")}
expected = model(**inputs, use_cache=False).loss.item()
trainer = Trainer(model, transformers.TrainingArguments("out"), pipe=pipe)
torch.save([expected, trainer.evaluate()["eval_loss"]], f"losses-{trainer.args.process_index}.pt")
"""


def test_the_trainers_evaluation_loss_is_a_mean_over_tokens_however_the_padding_falls(tmp_path):
    Path("evaluates.py").write_text(EVALUATES)
    model = save_tiny_model(tmp_path / "m", "gpt2", n_embd=16, n_layer=1, n_head=2)
    path, held = (write(tmp_path / name, sentences(70)) for name in ("t.parquet", "v.parquet"))
    typed = [f"data.path={path}", f"data.val_path={held}", "task=clm", f"text.tokenizer={model}", "text.max_length=16"]
    env = os.environ | {"ACCELERATE_USE_CPU": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    command(*TORCHRUN, "--nproc-per-node=2", "evaluates.py", model, *typed, "loader.batch_size=8", env=env)
    for rank in range(2):
        expected, found = torch.load(f"losses-{rank}.pt")
        assert found == pytest.approx(expected, rel=1e-5)
