"""Shows a row of each table as the model reads it, with the tokens that have labels marked."""

from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

import pyarrow as pa

from headrace.batching.split import Split
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.samples.tokenised import FLAW, HAS_LABEL, IDS
from headrace.text.sharing import shared_tokenizer

_OPEN, _CLOSE = "⟦", "⟧"
_SHOWN_AT_EACH_END = 150  # tokens, of a long stretch with labels or without
_MOST_STRETCHES, _MOST_TABLES = 20, 10


def lines(split: Split, storage: Storage) -> Iterator[str]:
    """Takes a split whose rows are tokenised. It reads the first row group of each of the first tables."""
    source, vocabulary, group = Source(split.index, storage), split.samples.vocabulary, 0
    tokenizer = shared_tokenizer(vocabulary) if vocabulary.definition else None
    for name, index in islice((split.index.sources or {"": split.index}).items(), _MOST_TABLES):
        yield from _of_rows(
            source.read_tokens(group), tokenizer, vocabulary.eos_id, f" of source {name}" if name else ""
        )
        group += index.groups.num_rows


def _of_rows(rows: pa.Table, tokenizer: Any, eos_id: int | None, of: str) -> Iterator[str]:
    flaws = rows[FLAW].to_pylist()
    yield ""
    if bad := [flaw for flaw in flaws if flaw]:
        yield f"{len(bad):,} of the first {len(flaws):,} rows{of} are bad, the first since {bad[0]}."
    good = (row for row, flaw in enumerate(flaws) if not flaw)
    cells = ((row, rows[IDS][row].as_py()) for row in good)
    row, ids = next(((row, ids) for row, ids in cells if ids and None not in ids and min(ids) >= 0), (0, None))
    if ids is None:
        return
    if HAS_LABEL in rows.column_names:
        has_label = rows[HAS_LABEL][row].as_py()
    else:  # a document, which is closed as it is packed
        ids = ids if eos_id in (None, ids[-1]) else [*ids, eos_id]
        has_label = [True] * len(ids)
    has_label[0] = False  # nothing predicts a first token
    yield f"A sample{of}: {len(ids):,} tokens, of which {_OPEN}{sum(has_label):,} have labels{_CLOSE}"
    yield from (f"  {line}" for line in _marked(ids, has_label, tokenizer).split("\n"))


def _marked(ids: list[int], has_label: list[bool], tokenizer: Any) -> str:
    def spelled(start: int, end: int) -> str:
        """A decoder may drop the space before a text's first word, so it is given the token before too."""
        if tokenizer is None:
            return "".join(f" {own}" for own in ids[start:end])
        first = max(0, start - 1)
        before, text = (tokenizer.decode(ids[first:stop], skip_special_tokens=False) for stop in (start, end))
        return text.removeprefix(before)

    pieces, end = list[str](), 0
    for is_labelled, stretch in groupby(has_label):
        start, end = end, end + len(list(stretch))
        if len(pieces) == _MOST_STRETCHES:
            return "".join(pieces) + f" … {len(ids) - start:,} tokens more"
        if (hidden := end - start - 2 * _SHOWN_AT_EACH_END) > 0:
            opening, ending = spelled(start, start + _SHOWN_AT_EACH_END), spelled(end - _SHOWN_AT_EACH_END, end)
            text = f"{opening} … {hidden:,} tokens … {ending}"
        else:
            text = spelled(start, end)
        pieces.append(f"{_OPEN}{text}{_CLOSE}" if is_labelled else text)
    return "".join(pieces)
