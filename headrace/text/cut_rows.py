"""Stops a default `text.max_length` that would cut or drop too many rows."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.lake.source import Source
from headrace.order.draws import derive, permutation
from headrace.samples.base import SplitTable
from headrace.text.sharing import shared_tokenizer
from headrace.text.vocabulary import Vocabulary

MOST_SHARE = 0.01
_MOST_GROUPS, _MOST_BYTES = 32, 256 * 2**20  # that are read
_MOST_TOKENISED, _MOST_PREPARED = 4096, 8192
_MOST_CHARACTERS = 20_000  # of one text, which is then known to be long
_ADDED_TOKENS = 8  # a text has no more tokens than bytes, apart from special ones


def too_short(width: int, share: float, enough: int, fate: str, most: int | None = None) -> HeadraceError:
    """The error for a default `width`. `share` of the rows are longer, and `fate` says what would become of those.

    `most` is the length that the tokenizer's model takes.
    """
    is_capped = most and most < enough
    way_out = f"{most}, the most that the tokenizer's model takes" if is_capped else f"{enough} to keep them"
    return HeadraceError(
        f"text.max_length is {width} by default, so {share:.1%} of the rows would be {fate}. Set "
        f"text.max_length={way_out}, or text.max_length={width} to accept that."
    )


def check(split: SplitTable, names: Sequence[str], vocabulary: Vocabulary, width: int) -> None:
    """Judges a default `width` by some of the split's row groups. `names` are its column of text or ids, or a pair."""
    index = split.index.only(names)
    groups = _sampled_groups(index)
    reader, share, longest = Source(index, split.storage), 0.0, 0
    tokenizer = shared_tokenizer(vocabulary) if index.schema.field(0).type == pa.large_string() else None
    step = -(-int(index.column("rows")[list(groups)].sum()) // _MOST_PREPARED) if index.is_prepared else 1
    tables = reader.read_some(dict.fromkeys(groups, slice(None, None, step)))
    for (group, weight), read in zip(groups.items(), tables, strict=True):
        table, stands_for = read.drop_null(), 1.0
        if tokenizer is None:
            lengths = _without_padding(table[0].combine_chunks(), width, vocabulary.pad_id)
        else:
            sizes = sum(pc.binary_length(column).to_numpy() for column in table.columns)
            suspects = np.flatnonzero(sizes + _ADDED_TOKENS > width)
            tried = suspects[permutation(derive("lengths", group), len(suspects))[: _MOST_TOKENISED // len(groups)]]
            texts = [pc.utf8_slice_codeunits(own.take(tried), 0, _MOST_CHARACTERS).to_pylist() for own in table.columns]
            encodings = tokenizer.encode_batch_fast(texts[0] if len(texts) == 1 else list(zip(*texts, strict=True)))
            lengths, stands_for = np.array(list(map(len, encodings))), len(suspects) / max(1, len(tried))
        share += weight * stands_for * (lengths > width).sum() / max(1, table.num_rows)
        longest = max(longest, int(lengths.max(initial=0)))
    if round(share, 9) > MOST_SHARE:
        raise too_short(width, share, longest, "cut", vocabulary.most_tokens)


def _sampled_groups(index: Index) -> dict[int, float]:
    """Some row groups, each with the share of the rows that it stands for.

    They range from the smallest rows to the largest, and lie closer at that end: a few may hold all long rows.
    """
    sizes, rows = index.column("bytes"), index.column("rows")
    count = np.clip(_MOST_BYTES // max(1, int(sizes.mean())), 3, _MOST_GROUPS)
    if len(rows) <= count:
        return dict(enumerate(rows / rows.sum()))
    order, edges = np.argsort(sizes / rows, kind="stable"), 1 - np.linspace(1, 0, count + 1) ** 3
    chosen = order[np.searchsorted(np.cumsum(rows[order]) / rows.sum(), (edges[:-1] + edges[1:]) / 2)]
    shares = np.bincount(chosen, np.diff(edges))
    return {group: shares[group] for group in chosen.tolist()}


def _without_padding(lists: pa.Array, width: int, pad_id: int | None) -> np.ndarray:
    """The number of tokens in each of the lists that are longer than `width`."""
    lists = lists.filter(pc.greater(pc.list_value_length(lists), width))
    lengths = pc.list_value_length(lists).to_numpy()
    if pad_id is None or not len(lists):
        return lengths
    is_token = lists.flatten().to_numpy(zero_copy_only=False) != pad_id
    return np.add.reduceat(is_token, np.cumsum(lengths) - lengths, dtype=np.int64)
