"""Turns a stored mask into its class numbers, exactly: a palette's indexes, or grey levels of up to 16 bits."""

import numpy as np

from headrace.errors import BadRow
from headrace.images.codecs import arrays, pillow
from headrace.images.codecs.decode import UPRIGHT, Cell, bad_if_it_fails, refuse_marked

MOST_VALUES = 2**16
_STRETCHED = {"L;2": 85, "L;4": 17}  # Pillow spreads the levels of such a PNG over 0 to 255


def read_mask(cell: Cell, max_pixels: int, *, may_be_lossy: bool = False) -> np.ndarray:
    """Returns upright H×W uint8 or uint16 values. Raises BadRow for anything that holds no class numbers."""
    if isinstance(cell, BadRow):
        raise cell
    if isinstance(cell, np.ndarray):
        return _checked(cell)
    refuse_marked(cell)
    with bad_if_it_fails(cell, "its mask cannot be decoded"):
        if bytes(cell[:6]).startswith(arrays.MAGICS):
            return _checked(arrays.load(cell, max_pixels))
        image = pillow.open_image(cell, max_pixels)
        arrays.check_size(image.height, image.width, max_pixels)
        if image.format in ("JPEG", "MPO") and not may_be_lossy:
            raise BadRow(
                "its mask is a JPEG, which blurs class numbers; save masks as PNG or, for grey levels that lie far "
                "apart, list them, as in data.classes=[0,255] +task.samples.soft_edges=true"
            )
        step = _STRETCHED.get(str(image.tile[0].args), 1) if image.tile else 1
        upright = UPRIGHT[pillow.orientation_of(image, cell)]
        pillow.load(image)
        return upright(_checked(np.asarray(image) // step if step > 1 else np.asarray(image)))


def palette_numbers(cell: Cell, max_pixels: int) -> dict[str, int]:
    """The number that a sound mask's palette gives each colour in use. It is empty without a palette."""
    if not isinstance(cell, memoryview) or bytes(cell[:6]).startswith(arrays.MAGICS):
        return {}
    if (image := pillow.open_image(cell, max_pixels)).mode != "P":
        return {}
    palette, used = bytes(image.getpalette() or ()), np.flatnonzero(image.histogram()).tolist()
    numbers = {f"#{palette[3 * number : 3 * number + 3].hex()}": number for number in used}
    return numbers if len(numbers) == len(used) else {}  # colours that repeat stand for no class


def _checked(values: np.ndarray) -> np.ndarray:
    if values.ndim == 3 and values.shape[2] <= 4:
        if values.shape[2] >= 3 and (values[..., 1:3] != values[..., :1]).any():
            raise BadRow("its mask is in colour; save it with a palette, or with class numbers as grey levels")
        has_transparency = values.shape[2] in (2, 4) and not values[..., -1].all()
        is_drawn_in_alpha = has_transparency and not np.ptp(values[..., 0])  # since it is of one colour throughout
        values = values[..., -1 if is_drawn_in_alpha else 0]
    elif values.ndim == 3 and len(values) == 1:
        values = values[0]
    if values.ndim != 2 or not values.size:
        raise BadRow(f"its mask has the shape {values.shape}, not height×width")
    if values.dtype in (np.uint8, bool):
        return values if values.dtype == np.uint8 else (values != 0).view(np.uint8)
    if not ((values >= -1) & (values < MOST_VALUES) & (values == np.floor(values))).all():
        raise BadRow(f"its mask holds values that are not whole numbers from 0 to {MOST_VALUES - 1}")
    return values.astype(np.int32).astype(np.uint16)  # −1, which marks ignored pixels in signed arrays, becomes 65535
