"""What only a GPU can show. `make test-gpu` runs these. Those that need a second GPU are skipped without it."""

import os
import re
from pathlib import Path

import pytest
import torch

import headrace
from headrace.loader.gpus import why_unusable
from tests.support.processes import command
from tests.support.runs import result, weights
from tests.support.tables import photo_table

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


@pytest.mark.parametrize("decode", ["actors", "device"])
def test_batches_that_are_made_ahead_of_a_busy_gpu_are_whole(tmp_path, decode):
    typed = [f"data.path={photo_table(tmp_path, rows=640)}", "image_size=32", "loader.batch_size=16"]
    busy, images = torch.ones(4096, 4096, device="cuda"), []
    for batch in headrace.load(*typed, f"loader.decode={decode}").loader(device="cuda"):
        for _ in range(10):
            busy @ busy
        images.append(batch["image"].clone())
    for image, expected in zip(images, headrace.load(*typed).loader(), strict=True):
        assert (image.cpu() - expected["image"]).abs().mean((1, 2, 3)).max() < 0.1


def test_a_loader_on_the_second_gpu_opens_no_context_on_the_first(table, two_gpus):
    Path("second.py").write_text(
        "import headrace, torch\n"
        f"next(iter(headrace.load('data.path={table}').loader(device='cuda:1')))\n"
        "print([torch._C._cuda_hasPrimaryContext(gpu) for gpu in (0, 1)])\n"
    )
    assert "[False, True]" in command("second")
