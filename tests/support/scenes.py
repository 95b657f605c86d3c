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
