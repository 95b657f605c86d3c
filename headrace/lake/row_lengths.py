"""The number of tokens in each row, which is counted once for each row group and kept on the node's disk."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from headrace.lake.disk_cache import DiskCache
from headrace.lake.row_tokens import RowTokens
from headrace.lake.schema import expanded

LENGTHS = "\0lengths"  # the column in which a `Source` gives them


@dataclass(frozen=True)
class RowLengths:
    """Its methods take the `Index.group_identity` of a row group. One without an identity is never cached."""

    count: Callable[[pa.Table], np.ndarray]
    recipe: str  # all that `count` depends on besides the rows
    cache: DiskCache
    tokens: RowTokens | None = None  # the ids that counting makes, if the task can pack from those

    def cached(self, identity: str | None) -> np.ndarray | None:
        content = self.cache.get(f"{identity} {self.recipe}") if identity else None
        return None if content is None else np.frombuffer(content, "<i4")

    def keep(self, identity: str | None, lengths: np.ndarray) -> None:
        if identity:
            self.cache.put(f"{identity} {self.recipe}", lengths.astype("<i4").tobytes())

    def of(self, identity: str | None, table: pa.Table) -> np.ndarray:
        """The lengths of the group's rows, which `table` holds."""
        if (lengths := self.cached(identity)) is None:
            lengths = self.count(expanded(table)).astype(np.int32)
            self.keep(identity, lengths)
        return lengths
