"""Mixup and CutMix. The samples at positions 2n and 2n + 1 of an epoch mix, whichever ranks have them."""

from dataclasses import dataclass

import cv2
import numpy as np

from headrace.config.pipeline_settings import BatchMix as Settings
from headrace.order.draws import beta, derive, uniform
from headrace.samples.base import Batch


def partners_of(positions: np.ndarray, num_samples: int) -> np.ndarray:
    """The last sample of an odd number is its own partner."""
    return np.minimum(positions ^ 1, num_samples - 1)


@dataclass(frozen=True)
class BatchMix:
    settings: Settings
    seed: int

    def __call__(self, arrays: Batch, epoch: int, positions: np.ndarray, partners: np.ndarray, others: Batch) -> Batch:
        """Mixes the images at these positions, in place, and returns `mix_label` and `mix_weight`.

        `partners` has each one's partner as a place in `arrays`, or past their end in `others`, which other ranks have.
        """
        images, count = arrays["image"], len(positions)
        weights, boxes = self._draw(derive(self.seed, "mix", epoch, positions // 2), images.shape[1:3])
        joined = {name: np.concatenate([own[name] for own in (arrays, others) if own]) for name in ("label", "valid")}
        weights[(partners == np.arange(count)) | ~joined["valid"][partners] | ~arrays["valid"]] = 0
        for place, partner in enumerate(partners.tolist()):
            if partner > place and weights[place]:  # each pair is met once, and both of it are changed
                other = images[partner] if partner < count else others["image"][partner - count]
                _mix_pair(images[place], other, float(weights[place]), boxes[place].tolist())
        labels = joined["label"][np.where(weights > 0, partners, np.arange(count))]
        return {"mix_label": labels, "mix_weight": weights.astype(np.float32)}

    def _draw(self, keys: np.ndarray, size: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The partner's share of each image, and CutMix's box (top, left, bottom, right), or zeros for Mixup."""
        mixup, cutmix, draws = self.settings.mixup, self.settings.cutmix, uniform(keys, 4)
        cuts = draws[:, 1] < (0.5 if mixup and cutmix else bool(cutmix))
        weights = np.where(cuts, beta(derive(keys, "cutmix"), cutmix or 1), beta(derive(keys, "mixup"), mixup or 1))
        centres, halves = (
            (draws[:, 2:] * size).astype(np.int64),
            (np.sqrt(weights)[:, None] * size).astype(np.int64) // 2,
        )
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
