"""How a function stands for a library's transform on the fast path.

It has the arguments and defaults of the transform, and returns the operations that do its work. Its annotations accept
only the values that those reproduce. Anything else, mistakes included, is left to the library itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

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
Range = Annotated[tuple[PositiveFloat, PositiveFloat], Ascending]
Fill = Byte | tuple[Byte, Byte, Byte]
Padding = (
    NonNegativeInt
    | tuple[NonNegativeInt, NonNegativeInt]
    | Annotated[list[NonNegativeInt], Field(min_length=4, max_length=4)]
)

OpFactory = Callable[..., list[Op] | None]


class Factories(dict[str, OpFactory]):
    """The functions that stand for one library's transforms, by the names of their classes."""

    def stands_for(self, name: str, *first: Any) -> Callable[[OpFactory], OpFactory]:
        """Registers a function, with its `first` arguments bound. It raises ValidationError for any that it refuses."""

        def register(function: OpFactory) -> OpFactory:
            self[name] = partial(validate_call(function), *first)
            return function

        return register


def flip(horizontal: bool, /, p: Share = 0.5) -> list[Op]:
    return [Flip(horizontal, p)]


def colour(fill: Fill) -> Colour:
    return (fill, fill, fill) if isinstance(fill, int) else fill


def margins(padding: Padding) -> tuple[int, int, int, int]:
    """Top, bottom, left and right, from one number, from two (across, down), or from left, top, right and bottom."""
    left, top, right, bottom = ([padding] * 4 if isinstance(padding, int) else [*padding, *padding])[:4]
    return top, bottom, left, right
