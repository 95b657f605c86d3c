"""A user's own steps."""

import os
import random
import sys

import cv2
import numpy as np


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
