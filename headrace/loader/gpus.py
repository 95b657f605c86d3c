"""Tells a GPU's faults apart: one that is counted but that Torch cannot use, and one that is out of memory."""

import re
from contextlib import suppress
from pathlib import Path

import torch

from headrace.errors import first_line

_LEAST_DRIVERS = {"11": 450, "12": 525, "13": 580}  # by CUDA's major version
_DRIVER_FILE = Path("/proc/driver/nvidia/version")
_NO_MEMORY = re.compile(  # as Torch's CPU allocator, CUDA, cuBLAS and cuDNN, and nvJPEG word it
    r"can't allocate memory|out of memory|_STATUS_ALLOC_FAILED|Failed to create (device|pinned) buffer"
    r"|(nvjpeg|Failed to (decode|transfer)).*: 5\b"
)


def is_out_of_memory(error: BaseException) -> bool:
    """Only Torch's own GPU allocator raises `OutOfMemoryError`. Each library beneath it has a message of its own."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_NO_MEMORY.search(str(error)))


def why_unusable() -> str | None:
    """Returns None if Torch can use a GPU, and otherwise the cause and the cure, worded to follow a machine's name."""
    try:
        torch.cuda.init()  # `is_available` may only count devices, as it does once Lightning has been imported
        return None
    except (RuntimeError, AssertionError) as error:
        said = first_line(error).rstrip(".")
    start, cuda = f"has a GPU that Torch {torch.__version__} cannot use", torch.version.cuda
    if not cuda:
        return f"{start}, since it was built without CUDA. Install a build with it, as pytorch.org describes."
    least, driver = _LEAST_DRIVERS.get(cuda.partition(".")[0]), _driver()
    needs = f"Its CUDA {cuda} needs NVIDIA's driver {f'{least} or later' if least else 'of that version'}"
    if driver is None:
        return f"{start}. {needs}, and none is loaded. Install one or, in a container, pass the GPU in."
    if least and driver < least:
        return (
            f"{start}. {needs}, but this is {driver}. Upgrade the driver, or install a Torch built for an older CUDA."
        )
    return f"{start}: {said}. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."


def _driver() -> int | None:
    with suppress(OSError):
        if found := re.search(r"\s(\d{3,})\.\d+", _DRIVER_FILE.read_text()):
            return int(found[1])
    return None
