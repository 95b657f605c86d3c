"""Draws a confusion matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

_MOST_CLASSES, _MOST_WITH_NUMBERS = 100, 30
_MARGIN, _LONGEST_NAME = 150, 22
_WHITE, _BLUE = np.array([255, 255, 255]), np.array([8, 48, 107])


def confusion_picture(cells: Sequence[Sequence[int]], classes: Sequence[Any]) -> Image.Image:
    """A row for each true class, shaded by the share of it that went to each column.

    `cells` lists the true class number, the predicted one, and their count. Of more than 100 classes, those with the
    most mistakes are drawn.
    """
    truth, predicted, counts = np.array(cells).T
    wrong = sum(np.bincount(numbers, counts * (truth != predicted), len(classes)) for numbers in (truth, predicted))
    present = np.union1d(truth, predicted)
    shown = np.sort(present[np.argsort(-np.asarray(wrong)[present], kind="stable")[:_MOST_CLASSES]])
    side = 34 if len(shown) <= _MOST_WITH_NUMBERS else 13
    names, totals = [str(classes[number])[:_LONGEST_NAME] for number in shown], np.bincount(truth, counts)

    across = Image.new("RGB", (_MARGIN, side * len(shown)), "white")  # the columns' names, before they are turned
    picture = Image.new("RGB", (max(_MARGIN + across.height, 420) + 8, _MARGIN + across.height + 26), "white")
    draw = ImageDraw.Draw(picture)
    for place, name in enumerate(" ".join(name.split()) for name in names):
        ImageDraw.Draw(across).text((4, (place + 0.5) * side), name, "black", anchor="lm")
        draw.text((_MARGIN - 4, _MARGIN + (place + 0.5) * side), name, "black", anchor="rm")
    picture.paste(across.rotate(90, expand=True), (_MARGIN, 0))
    is_shown = np.isin(truth, shown) & np.isin(predicted, shown)
    for true, said, count in np.array(cells)[is_shown].tolist():
        share, (top, left) = count / totals[true], _MARGIN + side * np.searchsorted(shown, [true, said])
        colour = _WHITE + (_BLUE - _WHITE) * (0.05 + 0.95 * np.sqrt(share))
        draw.rectangle((left, top, left + side - 1, top + side - 1), tuple(colour.astype(int).tolist()))
        if len(shown) <= _MOST_WITH_NUMBERS and share >= 0.005:
            draw.text(
                (left + side / 2, top + side / 2), f"{share:.0%}", "white" if share > 0.3 else "black", anchor="mm"
            )
    draw.rectangle((_MARGIN, _MARGIN, _MARGIN + across.height, _MARGIN + across.height), outline="grey")
    some = f" The {len(shown)} most confused of {len(present):,}." if len(shown) < len(present) else ""
    draw.text((4, picture.height - 18), f"Rows are true classes, columns predicted ones.{some}", "black")
    return picture
