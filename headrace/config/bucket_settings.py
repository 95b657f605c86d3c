"""The section `buckets` of the settings."""

from itertools import pairwise
from typing import Annotated, Any, Self, cast

from pydantic import BeforeValidator, Field, PositiveInt, StrictInt, model_validator

from headrace.config.section import Section

Finite = Annotated[float, Field(allow_inf_nan=False)]


def _listed(values: Any) -> Any:
    return () if values is None else values


class Buckets(Section):
    may_be_auto = ("values",)

    by: str | None = None
    edges: Annotated[tuple[StrictInt | Finite, ...] | tuple[str, ...], BeforeValidator(_listed)] = ()
    values: Annotated[tuple[Any, ...], Field(min_length=1)] | None = None  # of `by`, if each is a bucket
    batch_size: Annotated[tuple[PositiveInt, ...], BeforeValidator(_listed)] = ()
    image_size: Annotated[tuple[PositiveInt | tuple[PositiveInt, PositiveInt], ...], BeforeValidator(_listed)] = ()

    @property
    def count(self) -> int:
        return len(self.values) if self.values else len(self.edges) + 1

    @property
    def image_sides(self) -> list[tuple[int, int]]:
        return [(size, size) if isinstance(size, int) else (size[0], size[1]) for size in self.image_size]

    def names(self) -> list[str]:
        """What each bucket holds, in words."""
        if self.values:
            return ["null" if value is None else str(value) for value in self.values]
        between = [f"{start} to under {end}" for start, end in pairwise(self.edges)]
        return [f"under {self.edges[0]}", *between, f"{self.edges[-1]} and over"]

    def recipe(self, key: str) -> dict[str, Any]:
        recipe = super().recipe(key) if self.by else {f"{key}.by": None}
        return {name: value for name, value in recipe.items() if name != f"{key}.values" or value}

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if not self.by and (given := [name for name, value in self if value]):
            raise ValueError(f"buckets.{given[0]} has no effect without buckets.by")
        if any(start >= end for start, end in pairwise(cast(Any, self.edges))):
            raise ValueError(f"buckets.edges={list(self.edges)} must ascend")
        if self.edges and self.values:
            raise ValueError("buckets.edges and buckets.values both make the buckets; give one")
        values = self.values or ()
        if not all(isinstance(value, int | float | str | None) for value in values) or len({*values}) < len(values):
            raise ValueError("buckets.values must list numbers or texts, each once")
        return self
