"""A user's own transforms, collations, models and losses."""

import ctypes
import faulthandler
import os
import random
import sys
import time
from pathlib import Path

import cv2
import numpy as np

from headrace.errors import BadRow


def brighten(image, by):
    return cv2.add(image, (by,) * 3)


def noise(image, rng):
    return image ^ rng.integers(0, 8, image.shape, np.uint8)


class GlobalNoise:
    def __call__(self, image):
        return {"image": image ^ np.uint8(np.random.randint(16)) ^ np.uint8(random.randrange(16) << 4)}


def explode(image):
    raise KeyError("boom")


def stamp_process(image):
    """Writes facts about its process into the first pixels."""
    image = image.copy()
    image[0, 0] = list(os.getpid().to_bytes(3))
    image[0, 1] = cv2.getNumThreads(), "torch" in sys.modules, "albumentations" in sys.modules
    return image


def linear_model(num_classes, image_size):
    from torch import nn

    return nn.Sequential(nn.Flatten(), nn.Linear(3 * image_size**2, num_classes))


def greedy_model():
    from torch import nn

    class Greedy(nn.Linear):
        def forward(self, images):
            return images.new_empty(2**58)

    return Greedy(1, 1)


def jitter(sample, rng, by):
    if sample["x"] < 0:
        raise BadRow("x is negative")
    return {"features": np.float32([sample["x"] + rng.normal(0, by)]), "y": np.float32(sample["y"])}


def ragged(samples):
    return {
        "values": np.concatenate([sample["items"] for sample in samples]),
        "lengths": [len(s["items"]) for s in samples],
    }


def squared_error(model, batch):
    errors = model(batch["features"])[:, 0] - batch["y"]
    return {"loss": errors**2, "absolute_error": errors.abs()}


def mean_squared_error(model, batch):
    return squared_error(model, batch)["loss"].mean()


def sleep(image, seconds=8):
    time.sleep(seconds * ("default_worker" in sys.argv[0]))  # only in an actor
    return image


def dawdle(image):
    time.sleep(0.01)
    return image


def segfault_on_black(image):
    if not image.any():
        faulthandler.disable()  # or a forked worker prints pytest's report of the crash
        ctypes.string_at(0)
    return image


def fatal_collate(samples):
    os._exit(1)


def fatal_model(**_):
    os._exit(1)


def tally(image, path):
    with Path(path).open("ab") as file:
        file.write(b".")
    return image


def first_waits(image, folder, others):
    """The first call to find the file `armed` returns only once so many other calls have been made."""
    try:
        Path(folder, "armed").unlink()
    except FileNotFoundError:
        return tally(image, f"{folder}/tally")
    while Path(folder, "tally").stat().st_size < others:
        time.sleep(0.1)
    return image


JITTER = "task.samples.steps=[{_target_: tests.support.user_code.jitter, by: 0.01}]"


def with_logarithm(batch):
    return batch | {"logarithm": np.log1p(batch["id"])}
