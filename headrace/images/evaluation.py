"""The transforms of validation, when `val_augment` does not give them. They follow the geometry of training."""

from collections.abc import Sequence

import cv2
import numpy as np

from headrace.config.section import Target
from headrace.config.targets import instance
from headrace.images import ops
from headrace.images.fast_path import fast_ops
from headrace.images.libraries.origin import ALBUMENTATIONS, V2, library_of, role
from headrace.images.resize import ANTIALIASED, ANTIALIASED_CUBIC

Transforms = tuple[Target, ...]


def fit(height: int, width: int) -> Transforms:
    """Returns validation transforms that resize the shorter side and crop the centre."""
    return (
        {"_target_": "albumentations.SmallestMaxSize", "max_size": max(height, width)},
        {"_target_": "albumentations.CenterCrop", "height": height, "width": width},
    )


def stretch(height: int, width: int) -> Transforms:
    """Returns validation transforms that resize the whole image, so that no box is cut away."""
    return ({"_target_": "albumentations.Resize", "height": height, "width": width},)


def like_training(training: Sequence[Target], size: tuple[int, int], *, crops: bool, is_oblong: bool) -> Transforms:
    """A letterbox if training has one, or else `fit` if it `crops` and `stretch` if not, with training's filter.

    `is_oblong` says that `image_size` is a height and a width, which an image need only just cover.
    """
    own = [op for target in training for op in fast_ops(target) or _longest_side(target)]
    resize = next((op for op in own if isinstance(op, ops.Resize)), None)
    smooth = int(np.max(resize.interpolation)) if resize else cv2.INTER_LINEAR
    interpolation, antialias = "bicubic" if smooth == ANTIALIASED_CUBIC else "bilinear", smooth >= ANTIALIASED
    options = {"size": list(size), "interpolation": interpolation, "antialias": antialias}
    pad = next((op for op in own if isinstance(op, ops.Pad) and any(op.least)), None)
    if resize and resize.least_size == (1, 1) and pad:
        position = "center" if pad.centred else "top_left"
        return ({"_target_": "headrace.Letterbox", "fill": list(pad.fill), "position": position, **options},)
    if crops and (is_oblong or antialias):
        return {"_target_": "headrace.Cover", **options}, {"_target_": f"{V2}.CenterCrop", "size": list(size)}
    if not crops and antialias:
        return ({"_target_": f"{V2}.Resize", **options},)
    return fit(*size) if crops else stretch(*size)


def _longest_side(target: Target) -> list[ops.Op]:
    """Stand-ins for the two steps of albumentations' letterbox, where they take the per-image path."""
    built = instance(target)
    transform, given = (built, vars(built)) if library_of(built) == ALBUMENTATIONS else (target, target)
    if role(transform) == "fit":
        return [ops.ResizeToFrame((1, 1), cv2.INTER_LINEAR, covers=False)]
    if role(transform) == "pad":
        fill = tuple(np.broadcast_to(given.get("fill", 0), 3).astype(int).tolist())
        return [ops.Pad((0, 0, 0, 0), (1, 1), cv2.BORDER_CONSTANT, fill, given.get("position") != "top_left")]
    return []
