"""Images with coloured patches, whose boxes are known."""

import numpy as np

from tests.support.tables import encode

HEIGHT, WIDTH = 80, 120
COLOURS = {"blue": 2, "red": 0}


COCO = [[10.0, 20, 30, 24], [70, 40, 40, 32]]


def scene(boxes=COCO, kind="PNG", **options):
    image = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for (x, y, w, h), channel in zip(np.array(boxes, int), COLOURS.values(), strict=False):
        image[y : y + h, x : x + w, channel] = 255
    return encode(image, kind, **options)


def plain(rows=8):
    return {"boxes": [COCO] * rows, "label": [list(COLOURS)] * rows}


def patches(count, side=32):
    """Columns for every task on images: a red and perhaps a blue square on noise, and all that can be said of them."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(count):
        image, mask = rng.integers(0, 60, (side, side + 8, 3), np.uint8), np.zeros((side, side + 8), np.uint8)
        names = [name for name in ("red", "green", "blue") if rng.random() < 0.5]
        for number, name in enumerate(("red", "green", "blue")):
            top, left = rng.integers(0, side - 12), number * (side + 8) // 3
            if name in names:
                image[top : top + 12, left : left + 12, number], mask[top : top + 12, left : left + 12] = (
                    255,
                    number + 1,
                )
        row = {
            "image": encode(image, "PNG"),
            "mask": encode(mask, "PNG"),
            "tags": names,
            "count": 1000.0 + 50 * len(names),
        }
        rows.append(row | {"id": len(rows), "text": [2 + ("red", "green", "blue").index(name) for name in names] + [5]})
    return {name: [row[name] for row in rows] for name in rows[0]}
