"""Turns a column of plain texts into lists of token ids."""

from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.text.sharing import shared_tokenizer
from headrace.text.vocabulary import Vocabulary

_SLICE_BYTES = 2**22  # of text, whose encodings take some thirty times that


class TextEncoder:
    """Gives the ids that the tokenizer gives for each whole text, with each of its special tokens once."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = shared_tokenizer(vocabulary)

    def __call__(self, texts: pa.Array) -> pa.Array:
        """Takes `large_string`, and returns a `large_list` of int32, which is null where a text is."""
        slices = -(-texts.nbytes // _SLICE_BYTES)
        step = max(1, len(texts) // max(1, slices))
        return pa.concat_arrays([self._encode(texts[start : start + step]) for start in range(0, len(texts), step)])

    def _encode(self, texts: pa.Array) -> pa.Array:
        encodings = self._tokenizer.encode_batch_fast(texts.fill_null("").to_pylist())
        lists = list(map(added_once, encodings))
        offsets = np.cumsum([0, *map(len, lists)])
        ids = np.fromiter(chain.from_iterable(lists), np.int32, offsets[-1])
        return pa.LargeListArray.from_arrays(offsets, ids, mask=texts.is_null())


def added_once(encoding: Any) -> list[Any]:
    """The ids, without the BOS or the end token that the tokenizer adds if the text has that already."""
    ids = encoding.ids
    if len(ids) < 2 or (ids[0] != ids[1] and ids[-2] != ids[-1]):
        return ids
    is_added = encoding.special_tokens_mask
    first = int(is_added[:2] == [1, 0] and ids[0] == ids[1])
    return ids[first : len(ids) - (is_added[-2:] == [0, 1] and ids[-2] == ids[-1])]
