"""Which rows and columns of a table to index."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from headrace.lake.filters import Filter
from headrace.lake.labels import Label
from headrace.urls import redact_url


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The rows and columns to index. It carries the names of the settings too, so that errors can quote them."""

    path: str | tuple[str, ...]
    path_setting: str = "data.path"
    version: int | None = None
    filter: Filter | None = None
    share: tuple[float, float] = (0, 1)  # keeps the rows whose hash is in this part of [0, 1)
    share_key: str | None = None  # the column that is hashed; by default, the row's file and its number there
    without: Mapping[str, np.ndarray] = field(default_factory=dict)  # rows to leave out: their numbers, by file
    in_reading_order: bool = False  # `day=2` before `day=10`, and several paths as listed; otherwise, sorted as text
    required: Mapping[str, str] = field(default_factory=dict)  # the setting that names each column
    optional: tuple[str, ...] = ()  # data.keep: names or patterns, which some files may lack
    if_present: tuple[str, ...] = ()  # read like `optional`, but only if the table has them
    never_matched: frozenset[str] = frozenset()  # by those patterns
    for_prepare: bool = False  # all columns are read like `optional`
    label: str | None = None
    classes: tuple[Label, ...] | None = None  # data.classes
    minus_one_is_null: bool = False  # as it is anyway in a Hugging Face ClassLabel
    weight: str | None = None
    balance: bool = False

    @property
    def needed(self) -> tuple[str, ...]:
        """The columns that the index has, once any patterns are expanded."""
        first = self.optional if self.for_prepare else ()  # so that a row's dict has the table's order
        return tuple(dict.fromkeys([*first, *self.required, *self.optional]))

    @property
    def quoted_path(self) -> str:
        """The path as messages quote it: `setting=path`, redacted."""
        path = self.path if isinstance(self.path, str) else f"[{', '.join(self.path)}]"
        return redact_url(f"{self.path_setting}={path}")
