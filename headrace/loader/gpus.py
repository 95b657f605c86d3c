"""Says why Torch cannot use a GPU that the system reports. Ray, and even `device_count`, count such a one."""

import re
import warnings
from contextlib import suppress
from pathlib import Path

import torch

_LEAST_DRIVERS = {"11": 450, "12": 525, "13": 580}  # by CUDA's major version
_DRIVER_FILE = Path("/proc/driver/nvidia/version")


def why_unusable() -> str | None:
    """Returns None if Torch can use a GPU, and otherwise the cause and the cure, worded to follow a machine's name."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        if torch.cuda.is_available():
            return None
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
    said = f": {str(caught[0].message).partition('(Triggered')[0].strip()}" if caught else "."
    return f"{start}{said} Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."


def _driver() -> int | None:
    with suppress(OSError):
        if found := re.search(r"\s(\d{3,})\.\d+", _DRIVER_FILE.read_text()):
            return int(found[1])
    return None
