"""The base of the classes that stand for each library's transforms, and the types of their common arguments."""

from collections.abc import Callable
from functools import cache
from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, validate_call

from headrace.images.ops import Colour, Flip, Op


def _ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("the range is reversed")
    return pair


Byte = Annotated[int, Field(ge=0, le=255)]
Share = Annotated[float, Field(ge=0, le=1)]
Always = Annotated[float, Field(ge=1, le=1)]  # a probability that must be 1
Ascending = AfterValidator(_ascending)
Shares = Annotated[tuple[Share, Share], Ascending]
Range = Annotated[tuple[PositiveFloat, PositiveFloat], Ascending]
Fill = Byte | tuple[Byte, Byte, Byte]
_Margin = NonNegativeInt
Padding = _Margin | tuple[_Margin, _Margin] | tuple[_Margin, _Margin, _Margin, _Margin]


class Library:
    """Has a method for each transform of a library that has a fast path, with that one's name, arguments and defaults.

    It returns the operations that do the transform's work. Its annotations accept only the values that those
    reproduce. Anything else, mistakes included, is left to the library itself.
    """

    def _flip(self, horizontal: bool, /, p: Share = 0.5) -> list[Op]:
        return [Flip(horizontal, p)]


@cache
def stand_in(library: type[Library], name: str) -> Callable[..., list[Op] | None] | None:
    """A library's method for a transform, if it has one. That raises ValidationError for arguments that it refuses."""
    return validate_call(getattr(library(), name)) if name[:1].isupper() and hasattr(library, name) else None


def colour(fill: Fill) -> Colour:
    return (fill, fill, fill) if isinstance(fill, int) else fill


def margins(padding: Padding) -> tuple[int, int, int, int]:
    """Top, bottom, left and right, from one number, from two (across, down), or from left, top, right and bottom."""
    left, top, right, bottom = ([padding] * 4 if isinstance(padding, int) else [*padding, *padding])[:4]
    return top, bottom, left, right
