"""Image work on the device: normalising, and with `loader.decode=device` also decoding and cropping."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch.nn import functional

from headrace.errors import HeadraceError, first_line
from headrace.images.codecs.decode import Box
from headrace.images.device_decode import View
from headrace.images.resize import ANTIALIASED, ANTIALIASED_CUBIC
from headrace.kernel import library, pixels
from headrace.loader.gpus import is_out_of_memory
from headrace.samples import buffers


class Normalizer:
    """Turns uint8 N×H×W×3 images into normalised N×3×H×W floats, given a `mean` and `std` on the scale 0..1.

    The memory order stays the same, so the result is channels-last. `contiguous` and `on_cpu` also take clips,
    N×T×H×W×3, and give N×T×3×H×W.
    """

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self._mean, self._std = tuple(mean), tuple(std)

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        scale, shift = _coefficients(self._mean, self._std, images.shape[2], images.device)
        return images.float().mul_(scale).add_(shift).permute(0, 3, 1, 2)

    def contiguous(self, images: torch.Tensor) -> torch.Tensor:
        """The same values in Torch's default memory order, as torchvision gives them and as `view` needs."""
        if images.ndim == 5:
            return self.contiguous(images.flatten(0, 1)).unflatten(0, images.shape[:2])
        if images.is_cpu and images.dtype == torch.uint8 and images.shape[3] == 3:
            return torch.from_numpy(self.on_cpu(images.numpy()))
        scale, shift = (row.view(3, 1, 1) for row in _coefficients(self._mean, self._std, 1, images.device))
        return images.permute(0, 3, 1, 2).contiguous().float().mul_(scale).add_(shift)

    def on_cpu(self, images: np.ndarray) -> np.ndarray:
        """As `contiguous`, for an array. It frees the GIL, and starts none of Torch's threads."""
        if images.ndim == 5:
            return self.on_cpu(images.reshape(-1, *images.shape[2:])).reshape(*images.shape[:2], 3, *images.shape[2:4])
        scale, shift = _scale_and_shift(self._mean, self._std)
        out = buffers.empty((len(images), 3, *images.shape[1:3]), np.float32)
        if library.find():
            pixels.normalize(np.ascontiguousarray(images), scale, shift, out)
        else:
            np.multiply(images.transpose(0, 3, 1, 2), scale[:, None, None], out=out)
            out += shift[:, None, None]
        return out


@cache
def _scale_and_shift(mean: tuple[float, ...], std: tuple[float, ...]) -> np.ndarray:
    return np.array(np.broadcast_arrays(1 / (255 * np.array(std)), -np.array(mean) / std), np.float32)


@cache
def _coefficients(
    mean: tuple[float, ...], std: tuple[float, ...], width: int, device: torch.device
) -> list[torch.Tensor]:
    """Returns the scale and the shift that normalise uint8 pixels, each `width`×3.

    They span a whole row of pixels because, on the CPU, Torch does not vectorise a broadcast over just three values.
    """
    return [torch.tensor(value, device=device).repeat(width, 1) for value in _scale_and_shift(mean, std)]


def decode_on_device(
    sources: np.ndarray, views: np.ndarray, device: torch.device, size: int | list[int]
) -> torch.Tensor:
    """Decodes, crops, resizes and flips a batch's images, and returns them as uint8 N×H×W×3.

    `headrace.images.device_decode` gives the layout of `sources` and `views`. On a GPU, torchvision uses nvJPEG.
    """
    from torchvision.io import ImageReadMode, decode_jpeg

    height, width = [size] * 2 if isinstance(size, int) else size
    out = torch.zeros((len(sources), height, width, 3), dtype=torch.uint8, device=device)
    encoded = {
        place: torch.frombuffer(bytearray(source), dtype=torch.uint8)
        for place, source in enumerate(sources)
        if isinstance(source, bytes)
    }
    if device.type == "cuda":
        # nvJPEG writes on a stream of its own, into memory that the last batch's crops may still be reading on ours.
        torch.cuda.current_stream(device).synchronize()
    try:
        decoded = decode_jpeg(list(encoded.values()), ImageReadMode.RGB, device) if encoded else []
    except RuntimeError as error:
        if is_out_of_memory(error):  # which is no fault of the JPEG's
            raise torch.OutOfMemoryError(str(error)) from None
        raise HeadraceError(
            f"loader.decode=device failed on a JPEG ({first_line(error)}). Set loader.decode=actors."
        ) from None
    images = dict(zip(encoded, decoded, strict=True))
    for place, (source, view) in enumerate(zip(sources, map(View.of, views.tolist()), strict=True)):
        if place in images:
            out[place] = _cropped_and_resized(images[place], view)
        elif isinstance(source, np.ndarray):  # a worker has made this view
            out[place] = torch.tensor(source, device=device)
        if view.flipped_axes:
            out[place] = out[place].flip(view.flipped_axes)
    return out


def _cropped_and_resized(image: torch.Tensor, view: View) -> torch.Tensor:
    """The view of a 3×H×W image as H×W×3 whole floats, before its flips."""
    crop = _cut(image, view.region).float()
    # The CPU decodes a JPEG that shrinks this much at a smaller scale, which smooths it too.
    is_halved = all(side >= 2 * resized for side, resized in zip(view.region[2:], view.resized, strict=True))
    mode, antialias = "bicubic" if view.filter == ANTIALIASED_CUBIC else "bilinear", view.filter >= ANTIALIASED
    resized = functional.interpolate(crop[None], view.resized, mode=mode, antialias=antialias or is_halved)[0]
    if mode == "bicubic":
        resized.clamp_(0, 255)
    return _cut(resized, view.window).permute(1, 2, 0).round()


def _cut(image: torch.Tensor, box: Box) -> torch.Tensor:
    top, left, height, width = box
    return image[:, top : top + height, left : left + width]
