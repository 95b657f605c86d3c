"""Times a task's transforms on a few rows, to say which have left the fast path and what they cost."""

import time
from collections.abc import Iterator

import numpy as np

from headrace.images.augment import Augmenter
from headrace.images.fast_path import fast_ops
from headrace.lake.source import Source
from headrace.order.draws import derive
from headrace.samples.base import RowFailure, Samples
from headrace.samples.rows import Rows

_TIMED_ROWS = 32


def lines(samples: Samples, source: Source, *, fast_path: bool) -> Iterator[str]:
    """Yields nothing for a task without images."""
    augmenters = getattr(getattr(samples, "images", None), "augmenters", [])
    if not augmenters:
        return
    rows = Rows.of(next(source.read_some({0: slice(_TIMED_ROWS)})))
    keys, slow = derive("timing", np.arange(len(rows))), [own for own in augmenters if own.per_image_transforms]
    try:
        samples.make(rows.take(np.arange(1)), keys[:1])  # this imports the libraries
        before, began = [list(own.per_image.seconds) for own in slow], time.perf_counter()
        samples.make(rows, keys)
    except RowFailure as error:
        raise error.located(source.index) from None
    total = time.perf_counter() - began
    noun = "A row's list of images" if samples.joined else samples.images.sample_noun  # type: ignore[attr-defined]
    yield f"{noun} takes {_each(total, len(rows))} to decode and transform{'' if slow else ', all on the fast path'}"
    for augmenter, earlier in zip(slow, before, strict=True):
        transforms, cause = augmenter.per_image, _cause(augmenter) if fast_path else "loader.fast_path=false"
        yield f"  Off the fast path in {augmenter.setting}, since {cause}:"
        for name, start, end in zip(transforms.names, earlier, transforms.seconds, strict=True):
            yield f"    {name}: {_each(end - start, len(rows))} ({(end - start) / total:.0%})"


def _each(seconds: float, count: int) -> str:
    return f"{1000 * seconds / count:.2f} ms"


def _cause(augmenter: Augmenter) -> str:
    first, *rest = augmenter.per_image_transforms
    lack = "has none, or none for its arguments" if fast_ops(first) is None else "has none with boxes or masks"
    cause = f"{first['_target_'].rpartition('.')[2]} {lack}"
    if movable := [target["_target_"].rpartition(".")[2] for target in rest if fast_ops(target)]:
        cause += f" ({', '.join(movable)} would stay on it if listed before that)"
    return cause
