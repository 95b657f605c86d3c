"""What only a GPU can show. `make test-gpu` runs these. Those that need a second GPU are skipped without it."""

import os
import re
import signal
from pathlib import Path

import pytest
import torch

from headrace.loader.gpus import why_unusable
from tests.support.processes import TORCHRUN, command, start, wait_until
from tests.support.runs import result, weights
from tests.support.tables import ROOT, write
from tests.support.texts import save_tiny_model, sentences

pytestmark = pytest.mark.gpu
ON_GPU = "scale.gpus_per_worker=1"
engines = pytest.mark.parametrize("engine", ["engine=local", "engine=ray"])


@pytest.fixture(autouse=True)
def usable():
    assert torch.cuda.device_count(), "There is no GPU."
    assert why_unusable() is None


@pytest.fixture
def two_gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


@engines
@pytest.mark.parametrize("typed", [[], ["train.precision=bf16"], ["loader.decode=device", "augment=none"]])
def test_the_sample_is_learned_across_a_resume(engine, typed):
    typed = [engine, ON_GPU, "scale.workers=1", "train.epochs=4", "run.dir=out", *typed]
    assert "with 1 GPU rank" in command("app.train", *typed, "train.max_steps=100")
    command("app.train", *typed)
    assert result(Path("out"))["resumed_from_step"] == 100 and result(Path("out"))["val_accuracy"] > 0.7
    assert {tensor.device.type for tensor in weights(Path("out")).values()} == {"cpu"}


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_stopped_while_it_writes_checkpoints_goes_on_from_the_last(table, sent):
    typed = [f"data.path={table}", "engine=local", ON_GPU, "scale.workers=1", "model=resnet18", "image_size=32"]
    typed += ["loader.batch_size=8", "train.epochs=100", "train.checkpoint_every=2", "run.dir=out"]
    process = start("app.train", *typed)
    wait_until(lambda: len(list(Path().glob("out/checkpoints/step-*"))) > 1, process)
    process.send_signal(sent)
    output = process.communicate(timeout=60)[0]
    last = max(int(path.stem[5:]) for path in Path().glob("out/checkpoints/step-*"))
    assert sent == signal.SIGKILL or f"with a checkpoint at step {last}" in output
    command("app.train", *typed, f"train.max_steps={last + 3}")
    assert result(Path("out"))["resumed_from_step"] == last


def run_example(page, name, *arguments):
    """On every GPU, through NCCL."""
    Path(name).write_text(re.search(rf"```python\n(# {name}.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1])
    return command(*TORCHRUN, "--nproc-per-node=gpu", name, *arguments)


def test_the_manuals_ddp_loop_learns_the_sample():
    right, rows = re.search(r"(\d+) of (\d+) right", run_example("loader.md", "ddp_loop.py")).groups()
    assert int(right) > 0.6 * int(rows)


def test_the_manuals_fsdp_loop_resumes_to_the_same_losses(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.from_pretrained(model := save_tiny_model(tmp_path / "m", "llama", **sizes))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model)
    path = write(tmp_path / "t.parquet", sentences(260))

    def losses():
        typed = [model, f"data.path={path}", "text.max_length=16", "loader.batch_size=8"]
        output = run_example("language-models.md", "fsdp_loop.py", *typed)
        return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", output)}

    whole = losses()
    torch.save(torch.load("loader.pt") | {"step": 10}, "loader.pt")
    assert losses() == pytest.approx({20: whole[20], 30: whole[30]}, abs=2e-4)


@engines
def test_two_ranks_meet_through_nccl(engine, two_gpus):
    assert "with 2 GPU ranks" in command("app.train", engine, ON_GPU, "scale.workers=2", "train.max_steps=20")


@engines
def test_a_mistake_in_nccls_set_up_ends_the_run_at_once(engine, two_gpus):
    environment = os.environ | {"NCCL_NET": "Missing"}
    output = command("app.train", engine, ON_GPU, "scale.workers=2", env=environment, status=1)
    assert "NCCL" in output and "Lost a rank" not in output


@engines
def test_running_out_of_memory_names_the_settings(engine, table):
    typed = [f"data.path={table}", "model=resnet50", "image_size=2048", "loader.batch_size=120", "scale.workers=1"]
    output = command("app.train", engine, ON_GPU, *typed, "train.max_steps=1", status=1)
    assert re.search(r"memory.*loader\.batch_size", output, re.DOTALL) and "Lost a rank" not in output


def test_a_loader_on_the_second_gpu_opens_no_context_on_the_first(table, two_gpus):
    Path("second.py").write_text(
        "import headrace, torch\n"
        f"next(iter(headrace.load('data.path={table}').loader(device='cuda:1')))\n"
        "print([torch._C._cuda_hasPrimaryContext(gpu) for gpu in (0, 1)])\n"
    )
    assert "[False, True]" in command("second")
