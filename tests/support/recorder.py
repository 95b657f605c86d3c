"""Imported first by a script under test. Records the images that reach its model, and kills it at `KILL_AT` steps."""

import json
import os
import signal
import zlib
from pathlib import Path

import torch

_steps = 0


def digests(images):
    return [zlib.crc32(image.contiguous().numpy()) for image in images]


def _record(module, inputs):
    global _steps
    if not isinstance(module, torch.nn.Conv2d) or module.in_channels != 3:
        return
    if module.training and _steps == int(os.environ.get("KILL_AT", -1)):
        os.kill(os.getpid(), signal.SIGKILL)
    _steps += module.training
    rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0"))
    with Path(f"{'training' if module.training else 'validation'}-{rank}.jsonl").open("a") as file:
        file.write(json.dumps(digests(inputs[0])) + "\n")


torch.nn.modules.module.register_module_forward_pre_hook(_record)
