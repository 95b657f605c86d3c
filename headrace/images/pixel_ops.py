"""The fast path's operations that keep an image's size: RandAugment and its like, colour jitter, blur and erasing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from headrace.images.adjustments import Adjustment, Recolour
from headrace.images.ops import SHAPE_ATTEMPTS, Colour, Op, drawn_shapes, integers_up_to
from headrace.kernel import pixels
from headrace.order.draws import Keys, derive, normal, short_draws, uniform

_NOISE_BITS = 12


class PixelOp(Op):
    """An operation that works in place, on one image after another."""

    seconds = 2e-9


@dataclass(frozen=True)
class Jitter(PixelOp):
    """Applies each adjustment once, in a random order, by an amount that is drawn from its range."""

    ranges: tuple[tuple[Adjustment, tuple[float, float]], ...]

    def apply(self, images: np.ndarray, keys: Keys) -> np.ndarray:
        count, (least, most) = len(self.ranges), np.transpose([bounds for _, bounds in self.ranges])
        draws = uniform(keys, 2 * count)
        orders, amounts = np.argsort(draws[:, :count], axis=1), least + (most - least) * draws[:, count:]
        kinds = np.array([own.kind for own, _ in self.ranges if isinstance(own, Recolour)])
        if len(kinds) == count:
            pixels.recolour(list(images), kinds[orders], np.take_along_axis(amounts, orders, axis=1))
            return images
        for image, order, own in zip(images, orders.tolist(), amounts.tolist(), strict=True):
            for number in order:
                self.ranges[number][0](image, own[number])
        return images


@dataclass(frozen=True)
class Sometimes(PixelOp):
    """Applies some operations, together, to each image with probability `p`."""

    ops: tuple[Op, ...]
    p: float

    @property
    def can_be_followed(self) -> bool:  # type: ignore[override]
        return all(op.can_be_followed for op in self.ops)

    def apply(self, images: np.ndarray, keys: Keys) -> np.ndarray:
        if (chosen := np.flatnonzero(uniform(keys, 1)[:, 0] < self.p)).size:
            some = [images[place] for place in chosen]  # views, so that nothing is copied
            for number, op in enumerate(self.ops):
                op.apply(some, derive(keys[chosen], "op", number))  # type: ignore[arg-type]
        return images


class Choice(NamedTuple):
    """One of a policy's adjustments. Its amount is `at_zero` plus, or if `signed` perhaps minus, strength × `span`."""

    adjustments: tuple[Adjustment, ...]  # one is drawn; they differ only in their filter
    at_zero: float = 0
    span: float = 0
    signed: bool = False
    side: int | None = None  # 0 or 1, if the span is a share of the image's height or width
    rounding: Callable[[float], float] = float  # of the part that the strength gives
    least: float = -np.inf

    def apply(self, image: np.ndarray, strength: float, sign_draw: float, filter_draw: float) -> None:
        change = self.rounding(strength * self.span * (1 if self.side is None else image.shape[self.side]))
        amount = max(self.least, self.at_zero + (-change if self.signed and sign_draw < 0.5 else change))
        self.adjustments[int(filter_draw * len(self.adjustments))](image, amount)


class Strength(NamedTuple):
    """How a policy draws the strength of a choice, which is 1 at the end of its span."""

    mean: float
    std: float = 0  # infinite for a uniform draw up to `mean`
    most: float = 1
    bins: int | None = None  # of equal steps from 0 to `mean`, for a uniform draw

    def draw(self, keys: Keys, count: int) -> np.ndarray:
        if self.std != np.inf:
            return np.clip(self.mean + self.std * normal(keys, count), 0, self.most)
        draws = uniform(keys, count)
        shares = np.floor(draws * self.bins) / (self.bins - 1) if self.bins else draws
        return np.minimum(self.mean * shares, self.most)


@dataclass(frozen=True)
class Policy(PixelOp):
    """RandAugment and TrivialAugment: draws `count` choices for each image, and applies each with probability `p`."""

    choices: tuple[Choice, ...]
    count: int
    strength: Strength
    p: float = 1

    can_be_followed = False  # some choices move the pixels
    seconds = 4e-9

    def apply(self, images: np.ndarray, keys: Keys) -> np.ndarray:
        draws = uniform(keys, 4 * self.count).reshape(len(keys), self.count, 4)
        strengths = self.strength.draw(derive(keys, "strength"), self.count)
        for image, own_draws, own_strengths in zip(images, draws.tolist(), strengths.tolist(), strict=True):
            for (which, whether, *others), strength in zip(own_draws, own_strengths, strict=True):
                if whether < self.p:
                    self.choices[int(which * len(self.choices))].apply(image, strength, *others)
        return images


@cache
def _noise_table(fill: tuple[float, ...], spread: tuple[float, ...]) -> np.ndarray:
    """Equally likely levels of each channel, 3×n."""
    quantiles = [NormalDist().inv_cdf((n + 0.5) / 2**_NOISE_BITS) for n in range(2**_NOISE_BITS)]
    return np.clip(np.rint(np.outer(spread, quantiles) + np.array(fill)[:, None]), 0, 255).astype(np.uint8)


@dataclass(frozen=True)
class Erase(PixelOp):
    """With probability `p`, paints one rectangle: the first of ten drawn shapes that fits.

    `scale` bounds its share of the area, and `ratio` its height over its width. Its levels are normal around `fill`,
    with the standard deviations `spread`, and are drawn for each pixel or else once.
    """

    p: float
    scale: tuple[float, float]
    ratio: tuple[float, float]
    fill: tuple[float, ...]
    spread: tuple[float, ...] = (0, 0, 0)
    per_pixel: bool = False

    def apply(self, images: np.ndarray, keys: Keys) -> np.ndarray:
        size, draws = np.array(images[0].shape[:2]), uniform(keys, 3 + 2 * SHAPE_ATTEMPTS)
        tried = drawn_shapes(size[None], draws[:, 3:], self.scale, self.ratio)[..., ::-1]
        fits = np.asarray((tried < size).all(axis=2))
        shapes = tried[np.arange(len(keys)), fits.argmax(axis=1)]
        corners, levels = integers_up_to(size - shapes, draws[:, 1:3]), _noise_table(self.fill, self.spread)
        for place in np.flatnonzero((draws[:, 0] < self.p) & fits.any(axis=1)).tolist():
            (top, left), (height, width) = corners[place], shapes[place]
            shape = (height, width) if self.per_pixel else (1, 1)
            noise = short_draws(derive(keys[place : place + 1], "noise"), 3 * shape[0] * shape[1]) >> 16 - _NOISE_BITS
            for channel, own in enumerate(noise.reshape(3, *shape)):
                images[place][top : top + height, left : left + width, channel] = levels[channel].take(own)
        return images


@dataclass(frozen=True)
class EraseSeveral(PixelOp):
    """As `one`, with from `least` to `most` rectangles that share its area, as timm paints them."""

    one: Erase
    least: int
    most: int

    def apply(self, images: np.ndarray, keys: Keys) -> np.ndarray:
        draws = uniform(keys, 2)
        counts = self.least + integers_up_to(np.array(self.most - self.least), draws[:, 1])
        for place in np.flatnonzero(draws[:, 0] < self.one.p).tolist():
            count, (smallest, largest) = int(counts[place]), self.one.scale
            share = replace(self.one, p=1, scale=(smallest / count, largest / count))
            for number in range(count):
                share.apply(images[place][None], derive(keys[place : place + 1], "rectangle", number))
        return images


@dataclass(frozen=True)
class Cutout(Op):
    """Paints random rectangles (holes) on each image with probability `p`.

    `holes`, `heights` and `widths` are ranges. Sides are in pixels if the heights reach 1, else shares of the image.
    """

    holes: tuple[int, int]
    heights: tuple[float, float]
    widths: tuple[float, float]
    fill: Colour
    p: float

    can_be_followed = False  # albumentations drops the boxes that holes hide

    def apply(self, images: np.ndarray, keys: Keys) -> np.ndarray:
        fewest, most = self.holes
        size = np.array(images.shape[1:3])
        draws = uniform(keys, 2 + 4 * most)
        counts = np.where(draws[:, 0] < self.p, fewest + integers_up_to(np.array(most - fewest), draws[:, 1]), 0)
        places, holes = np.nonzero(np.arange(most) < counts[:, None])
        draws = draws[:, 2:].reshape(len(keys), most, 4)[places, holes]
        smallest, largest = np.transpose([self.heights, self.widths])
        if self.heights[1] >= 1:
            smallest, largest = np.minimum(smallest, size).astype(np.int64), np.minimum(largest, size).astype(np.int64)
            shapes = smallest + integers_up_to(largest - smallest, draws[:, :2])
        else:
            shapes = np.minimum((size * (smallest + (largest - smallest) * draws[:, :2])).astype(np.int64), size)
        corners = integers_up_to(size - shapes, draws[:, 2:])
        fill = self.fill[0] if len(set(self.fill)) == 1 else np.array(self.fill, np.uint8)
        for place, top, left, bottom, right in np.column_stack([places, corners, corners + shapes]).tolist():
            images[place, top:bottom, left:right] = fill
        return images
