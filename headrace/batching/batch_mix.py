"""Mixup and CutMix. The samples at positions 2n and 2n + 1 of an epoch mix, whichever ranks have them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import cv2
import numpy as np

from headrace.config.pipeline_settings import BatchMix as Settings
from headrace.errors import HeadraceError
from headrace.order.draws import beta, derive, uniform
from headrace.samples.base import Batch


def check(settings: Settings, arrays: Collection[str], *, task: str, decode: str, batch_size: int) -> None:
    """Raises unless a task that makes these arrays can be mixed."""
    if set(arrays) == {"image", "mask"}:
        if settings.mixup:
            raise HeadraceError(f"batch_mix.mixup would give a pixel of {task} two classes. Use batch_mix.cutmix.")
    elif "image" not in arrays or "label" not in arrays or "input_ids" in arrays:
        raise HeadraceError(f"batch_mix mixes a whole image and its label, so it cannot act on {task}. Leave it out.")
    if decode == "device":
        raise HeadraceError("batch_mix needs the pixels, which loader.decode=device makes later. Leave one out.")
    check_batch_size(batch_size)


def check_batch_size(batch_size: int, section: str = "loader") -> None:
    if batch_size % 2:
        raise HeadraceError(f"batch_mix mixes pairs, so {section}.batch_size={batch_size} must be even.")


@dataclass(frozen=True)
class BatchMix:
    settings: Settings
    seed: int

    def __call__(
        self, arrays: Batch, epoch: int, positions: np.ndarray, num_samples: int, make: Callable[[np.ndarray], Batch]
    ) -> Batch:
        """Mixes the images at these positions, in place. Returns `mix_label` and `mix_weight`, or mixes the masks.

        If a pair spans two ranks, each rank has `make` build the other's sample too.
        """
        count, has_label = len(positions), "label" in arrays
        weights, boxes = self._draw(derive(self.seed, "mix", epoch, positions // 2), arrays["image"].shape[1:3])
        wanted = np.minimum(positions ^ 1, num_samples - 1)  # the last of an odd number is its own partner
        is_missing = ~np.isin(wanted, positions)
        others = make(wanted[is_missing]) if is_missing.any() else {}
        # Each one's partner, as a place in `arrays`, or past their end in `others`.
        partners = np.where(is_missing, count + np.cumsum(is_missing) - 1, np.searchsorted(positions, wanted))

        def of_all(name: str) -> np.ndarray:
            return np.concatenate([own[name] for own in (arrays, others) if own])

        weights[(partners == np.arange(count)) | ~of_all("valid")[partners] | ~arrays["valid"]] = 0
        for place, partner in enumerate(partners.tolist()):
            if partner > place and weights[place]:  # each pair is met once, and both of it are changed
                for name in ("image",) if has_label else ("image", "mask"):
                    other = arrays[name][partner] if partner < count else others[name][partner - count]
                    _mix_pair(arrays[name][place], other, float(weights[place]), boxes[place].tolist())
        if not has_label:
            return {}
        labels = of_all("label")[np.where(weights > 0, partners, np.arange(count))]
        return {"mix_label": labels, "mix_weight": weights.astype(np.float32)}

    def _draw(self, keys: np.ndarray, size: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The partner's share of each image, and CutMix's box (top, left, bottom, right), or zeros for Mixup."""
        mixup, cutmix, draws = self.settings.mixup, self.settings.cutmix, uniform(keys, 4)
        cuts = draws[:, 1] < (0.5 if mixup and cutmix else bool(cutmix))
        weights = np.where(cuts, beta(derive(keys, "cutmix"), cutmix or 1), beta(derive(keys, "mixup"), mixup or 1))
        centres = (draws[:, 2:] * size).astype(np.int64)
        halves = (np.sqrt(weights)[:, None] * size).astype(np.int64) // 2
        starts, ends = np.maximum(centres - halves, 0), np.minimum(centres + halves, size)
        weights = np.where(cuts, (ends - starts).prod(axis=1) / np.prod(size), weights)
        return weights * (draws[:, 0] < self.settings.probability), np.hstack([starts, ends]) * cuts[:, None]


def _mix_pair(first: np.ndarray, second: np.ndarray, weight: float, box: list[int]) -> None:
    top, left, bottom, right = box
    if bottom:
        first, second = first[top:bottom, left:right], second[top:bottom, left:right]
        first[:], second[:] = second.copy(), first.copy()
    else:
        mixed = cv2.addWeighted(first, 1 - weight, second, weight, 0)
        cv2.addWeighted(second, 1 - weight, first, weight, 0, dst=second)
        first[:] = mixed
