"""What is said of a GPU's faults, as far as that can be shown without one. tests/gpu has the rest."""

from unittest.mock import Mock

import pytest
import torch
from torch.distributed import DistBackendError

from headrace.batching.stalls import POOL_START_SECONDS
from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from headrace.loader import gpus
from headrace.loader.device import to_device
from tests.support.tables import photos
from train.launch.local import settle_local_ranks
from train.launch.outcomes import lost_a_peer
from train.launch.watchdog import collective_timeout
from train.rank.memory import explaining_memory


@pytest.mark.parametrize(
    ("cuda", "driver", "message"),
    [
        ("13.0", "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue", "580 or later, but this is 550"),
        (
            "13.0",
            "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.65.06",
            "CUDA unknown error. Check `nvidia-smi`",
        ),
        ("13.0", "", "none is loaded"),
        (None, "", "built without CUDA"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(tmp_path, monkeypatch, cuda, driver, message):
    (tmp_path / "version").write_text(driver)
    monkeypatch.setattr(gpus, "_DRIVER_FILE", tmp_path / "version")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # as under PYTORCH_NVML_BASED_CUDA_CHECK=1
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError("CUDA unknown error.")))
    with pytest.raises(HeadraceError, match=f"{message}.*scale.gpus_per_worker=0"):
        settle_local_ranks(load_settings().scale)


@pytest.mark.parametrize(
    ("text", "is_lost"),
    [
        ("ncclRemoteError: A call failed possibly due to a network error or a remote process exiting", True),
        ("NCCL communicator was aborted on rank 0.", True),
        ("ncclInvalidUsage: This usually reflects invalid usage of NCCL library. Duplicate GPU detected", False),
        ("ncclInternalError: Internal check failed. Bootstrap : no socket interface found", False),
        ("ncclSystemError: Error while creating shared memory segment /dev/shm/nccl-1", False),
        ("ncclSystemError: socketStartConnect: Connect to 172.17.0.1<4711> failed : Connection refused", False),
        (
            "ncclRemoteError: socketPollConnect: connect returned Connection timed out, exceeded error retry count",
            False,
        ),
    ],
)
def test_a_mistake_in_nccls_set_up_is_no_lost_peer(text, is_lost):
    assert lost_a_peer(DistBackendError(text)) == is_lost


def test_ranks_wait_for_each_other_longer_than_one_may_wait_for_data():
    seconds = collective_timeout(load_settings(["loader.timeout_seconds=7200"]), 8).total_seconds()
    assert 7200 + POOL_START_SECONDS < seconds < 8000


@pytest.mark.parametrize("text", ["CUDA error: out of memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"])
def test_a_library_that_is_out_of_memory_names_the_batch_size(text):
    with pytest.raises(HeadraceError, match=r"Lower loader\.batch_size"), explaining_memory(64, 1):
        raise RuntimeError(text)


@pytest.mark.parametrize(
    "text", ["CUDA out of memory.", "Failed to create device buffer: 5", "Failed to initialize nvjpeg with hardware: 5"]
)
def test_running_out_of_memory_is_not_blamed_on_a_jpeg(table, monkeypatch, text):
    monkeypatch.setattr("torchvision.io.decode_jpeg", Mock(side_effect=RuntimeError(text)))
    with pytest.raises(torch.OutOfMemoryError):
        to_device(photos(table, "loader.decode=device").batch(0), torch.device("cpu"), 16)
