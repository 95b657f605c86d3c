"""Validated settings of `app.pack`."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from pipelines.settings import Location, Names, Section, Size


class Pack(Section):
    source: Location | None
    out: Location | None
    format: Literal["auto", "folder", "coco", "csv", "jsonl"]
    images: Location | None
    partition_by: Names
    row_group_bytes: Annotated[Size, Field(gt=0)]
    file_bytes: Annotated[Size, Field(gt=0)]
    encoding: str
    delimiter: str | None
    skip_lines: NonNegativeInt
    types: dict[str, Literal["text", "integer", "float"]]
