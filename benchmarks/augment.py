"""Times one augmentation at a time, on one core: our fast path, albumentations, torchvision and kornia.

python -m benchmarks.augment --photos DIR
"""

import os
import sys
import timeit
from functools import partial

import numpy as np
from PIL import Image

from benchmarks import environments
from benchmarks.commands import parser_with_inputs
from benchmarks.tables import photos_in

_BATCH, _SIDES = 64, (32, 224)


def steps(side):
    """Each as albumentations' name and arguments, torchvision's transform and kornia's."""
    from kornia import augmentation as K
    from torchvision.transforms import v2

    hole, half, square = side // 4, side // 2, {"scale": (1 / 16, 1 / 16), "ratio": (1, 1), "p": 1}
    holes = {"num_holes_range": [1, 1], "hole_height_range": [hole] * 2, "hole_width_range": [hole] * 2, "p": 1}
    return {
        "flip": ("HorizontalFlip", {}, v2.RandomHorizontalFlip(), K.RandomHorizontalFlip()),
        "cutout": ("CoarseDropout", holes, v2.RandomErasing(**square), K.RandomErasing(**square)),
        "crop": ("RandomCrop", {"height": half, "width": half}, v2.RandomCrop(half), K.RandomCrop((half, half))),
        "resized crop": (
            "RandomResizedCrop",
            {"size": [side, side]},
            v2.RandomResizedCrop(side, antialias=False),
            K.RandomResizedCrop((side, side)),
        ),
    }


def contenders(images, name, arguments, vision, kornia):
    """Each turns a batch of decoded images, in the form that it likes, into a batch."""
    import albumentations as A
    import torch

    from headrace.images.augment import Augmenter
    from headrace.order.draws import derive

    ours = Augmenter([{"_target_": f"albumentations.{name}", **arguments}], "augment", fast=True, max_pixels=10**8)
    assert not ours.per_image_transforms
    theirs, tensors = getattr(A, name)(**arguments), torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()
    size = theirs(image=images[0])["image"].shape[:2]
    return {
        "Headrace": lambda: ours.batch(list(images), derive("bench", np.arange(len(images))), size, None),
        "albumentations": lambda: np.stack([theirs(image=image)["image"] for image in images]),
        "torchvision": lambda: torch.stack([vision(image) for image in tensors]),
        "kornia": partial(kornia, tensors / 255),
    }


def main():
    photos = photos_in(parser_with_inputs(__doc__).parse_args().photos)
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import cv2
    import torch

    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    print("| µs an image | side | Headrace | albumentations | torchvision | kornia |\n" + "|---" * 6 + "|")
    for side in _SIDES:
        images = np.stack([Image.open(path).convert("RGB").resize((side, side)) for path in (photos * _BATCH)[:_BATCH]])
        for label, step in steps(side).items():
            calls = contenders(images, *step).values()
            rounds = [[timeit.timeit(call, number=3) / 3 / _BATCH for call in calls] for _ in range(7)]
            print(f"| {label} | {side} | {' | '.join(f'{1e6 * cost:,.1f}' for cost in np.median(rounds, 0))} |")


if __name__ == "__main__":
    if sys.executable != (python := environments.python("kornia")) and os.path.exists(python):  # noqa: PTH110
        os.execv(python, [python, "-m", __spec__.name, *sys.argv[1:]])
    main()
