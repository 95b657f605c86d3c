"""A row group as token ids, which are made once and kept on the node's disk. Row stores hold them in place of text."""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa

from headrace.lake.disk_cache import DiskCache
from headrace.lake.streams import from_bytes, to_bytes


@dataclass(frozen=True)
class RowTokens:
    """Its methods take the `Index.group_identity` of a row group. One without an identity is never cached."""

    # Given a row group's number and its rows as they are stored, these return the tokenised rows with their lengths.
    tokenise: Callable[[int, pa.Table], pa.Table]
    tokenise_in_store: Callable[[int, pa.Table], pa.Table]  # which runs no `prepare` in its own process
    recipe: str  # all that they depend on besides the rows
    cache: DiskCache | None  # None if the table stores ids, which are no slower to read from there

    def cached(self, identity: str | None) -> pa.Table | None:
        content = self.cache.get(f"{identity} tokens {self.recipe}") if self.cache and identity else None
        return None if content is None else from_bytes(content)

    def keep(self, identity: str | None, tokens: pa.Table) -> None:
        if self.cache and identity:
            self.cache.put(f"{identity} tokens {self.recipe}", to_bytes(tokens))
