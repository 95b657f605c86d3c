"""Validated settings of `app.pack`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt

from pipelines.settings import Auto, Location, Section, Size


def _as_list(names: object) -> object:
    return [names] if isinstance(names, str) and names != "auto" else names


class Pack(Section):
    source: Location | None
    out: Location | None
    format: Literal["auto", "folder", "coco", "csv", "jsonl"]
    images: Location | None
    partition_by: Annotated[tuple[str, ...] | Auto, BeforeValidator(_as_list)]
    row_group_bytes: Annotated[Size, Field(gt=0)]
    file_bytes: Annotated[Size, Field(gt=0)]
    encoding: str
    delimiter: str | None
    skip_lines: NonNegativeInt
    types: dict[str, Literal["text", "integer", "float"]]
