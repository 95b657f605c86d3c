"""Settles what the four numbers of a table's boxes mean, from their fields' names and their values."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from headrace.errors import HeadraceError
from headrace.images.boxes import FORMATS, Format, Layout, clipped, extent, to_corners

# The names of fields for x and y, without case, separators, or a leading `box` or `bbox`.
_ORIGINS = ("xmin ymin", "minx miny", "x0 y0", "x1 y1", "left top", "xtl ytl", "x y")
_ENDS = ("xmax ymax", "maxx maxy", "x2 y2", "x1 y1", "right bottom", "xbr ybr")
_CENTRES = ("cx cy", "xc yc", "xcenter ycenter", "centerx centery", "xcentre ycentre", "centrex centrey")
_SIZES = ("w h", "width height")

_LARGEST_FRACTION = 1.5  # a box may stick out of its image
_FEWEST_ODD_BOXES, _FEWEST_TO_CORRELATE = 4, 16


class Fields(NamedTuple):
    """Four fields of a struct that make a box, and the layouts that their names allow."""

    names: tuple[str, ...]
    layouts: tuple[Layout, ...]


def _readings(names: Sequence[str]) -> Iterator[Fields]:
    stored = {re.sub(r"^b?box|[\W_]", "", name.lower()): name for name in names}

    def present(pairs: tuple[str, ...]) -> list[tuple[str, ...]]:
        return [tuple(stored[key] for key in pair.split()) for pair in pairs if stored.keys() >= set(pair.split())]

    origins, sizes, plain = present(_ORIGINS), present(_SIZES)[:1], present(("x y",))
    ends = [end for end in present(_ENDS) if end not in origins[:1]]
    if origins and ends:
        yield Fields(origins[0] + ends[0], ("corners",))
    for size in sizes:
        yield from (Fields(centre + size, ("centre and size",)) for centre in present(_CENTRES))
        if plain:  # most writers mean the top left corner, but YOLO's mean the centre
            yield Fields(plain[0] + size, ("corner and size", "centre and size"))
        elif origins and not ends:  # beside two corners, a width and a height may be the image's
            yield Fields(origins[0] + size, ("corner and size",))


def fields_of(names: Sequence[str], given: Format | None) -> Fields | None:
    """The fields of a struct that make its box, or None if none do. Raises if they contradict the `given` format."""
    readings = list(_readings(names))
    agreeing = [fields for fields in readings if not given or FORMATS[given].layout in fields.layouts]
    if given and readings and not agreeing:
        raise HeadraceError(
            f"data.box_format={given} means {FORMATS[given].layout}, but the boxes' fields are "
            f"{', '.join(readings[0].names)}. Leave it out, or set one of {', '.join(_formats_of(readings[0]))}."
        )
    return agreeing[0] if agreeing else None


def _formats_of(fields: Fields | None) -> list[Format]:
    return [name for name, meaning in FORMATS.items() if not fields or meaning.layout in fields.layouts]


def named_format(fields: Fields, boxes: np.ndarray, usual: Format) -> Format:
    """The format of K×4 boxes with these fields. `usual` decides between several that fit, and otherwise it raises."""
    boxes = boxes[np.isfinite(boxes).all(axis=1)]
    in_fractions = bool(len(boxes) and (np.abs(boxes) <= _LARGEST_FRACTION).all(axis=1).mean() > 0.5)
    formats = [name for name in _formats_of(fields) if FORMATS[name].in_fractions == in_fractions]
    if len(formats) == 1 or not in_fractions:
        return usual if usual in formats else formats[0]
    fitting = [name for name in formats if not _overflows(boxes, np.full((len(boxes), 2), 100), name).any()]
    if len(fitting) == 1:
        return fitting[0]
    if usual in formats:
        return usual
    raise HeadraceError(
        f"The boxes' fields {', '.join(fields.names)} hold fractions, and do not say which point x and y are. Set "
        "data.box_format=yolo for the centre, or data.box_format=coco_fractions for the top left corner."
    )


def _overflows(boxes: np.ndarray, sizes: np.ndarray, name: Format) -> np.ndarray:
    """Marks those of K×4 boxes that are inside out, or reach over a pixel beyond their images of K×2 `sizes`."""
    corners = to_corners(boxes[:, None], sizes, name)
    is_outside = ((corners < -1.5) | (corners > extent(sizes) + 1.5)).any(axis=2)
    return (is_outside | (corners[..., 2:] <= corners[..., :2]).any(axis=2))[:, 0]


def _implausible(boxes: np.ndarray, sizes: np.ndarray, name: Format) -> int:
    """Counts the boxes that rounding cannot explain: under a pixel in their image, or over a tenth outside."""
    corners = to_corners(boxes[:, None], sizes, name)
    area, visible_area = (np.prod(box[..., 2:] - box[..., :2], axis=-1) for box in (corners, clipped(corners, sizes)))
    return int((~((visible_area >= 1) & (visible_area >= 0.9 * area))).sum())


def _move_together(boxes: np.ndarray, sizes: np.ndarray) -> bool:
    """Whether the last two numbers rise with the first two, as a far corner does and a width and a height do not."""
    boxes, kept = np.unique(boxes, axis=0, return_index=True)
    if len(boxes) < _FEWEST_TO_CORRELATE or not np.ptp(boxes, axis=0).all():
        return False
    with np.errstate(invalid="ignore", divide="ignore"):
        # Large images have large numbers all round, so it must hold for shares of the image too.
        each = [np.corrcoef(own.T).diagonal(2) for own in (boxes, boxes / extent(sizes[kept])[:, 0])]
    return bool((np.array(each) > 0.5).all())


def check_upright(boxes: np.ndarray, sizes: np.ndarray, name: Format) -> None:
    """Raises if K×4 boxes, in images that EXIF turns by a quarter to K×2 `sizes`, fit only the unturned pixels."""
    outside = int(_overflows(boxes, sizes, name).sum())
    if outside >= max(_FEWEST_ODD_BOXES, len(boxes) / 10) and not _overflows(boxes, sizes[:, ::-1], name).any():
        raise HeadraceError(
            f"{outside} boxes of data.columns.boxes lie outside their upright images, but fit them as they are stored, "
            "before their EXIF orientation turns them. Remove the orientation from those files, or turn the boxes."
        )


def check(boxes: np.ndarray, sizes: np.ndarray, name: Format, fields: Fields | None, *, is_assumed: bool) -> None:
    """Raises if K×4 boxes, whose images have K×2 `sizes`, seem not to be in this format. A few may be off.

    If the format `is_assumed`, and not the user's choice, it also raises if another fits clearly better.
    """
    wrong_by_format = {own: _implausible(boxes, sizes, own) for own in _formats_of(fields)}
    wrong, total, fewest = wrong_by_format[name], len(boxes), min(wrong_by_format.values())
    better = [own for own, count in wrong_by_format.items() if count == fewest < wrong / 4]
    enough_to_judge = wrong >= _FEWEST_ODD_BOXES or 0 < wrong == total
    if enough_to_judge and (wrong > total / 2 or (better and wrong > total / 8)):
        advice = f"They fit data.box_format={' or '.join(better)}." if better else f"There are: {', '.join(FORMATS)}."
        raise HeadraceError(
            f"data.box_format={name}: {wrong} of the first {total} boxes are empty or outside their images. {advice}"
        )
    if not is_assumed:
        return
    fitting = [own for own, count in wrong_by_format.items() if not count and not _overflows(boxes, sizes, own).any()]
    if _overflows(boxes, sizes, name).sum() < max(_FEWEST_ODD_BOXES, total / 50):
        fitting = ["voc"] if name == "coco" and "voc" in fitting and _move_together(boxes, sizes) else []
    if fitting:
        raise HeadraceError(
            f"The first {total} boxes look more like {FORMATS[fitting[0]].layout} than {FORMATS[name].layout}. Set "
            f"data.box_format={fitting[0]} if they are, and otherwise data.box_format={name}."
        )
