"""The fields of packed tokens, made to give each row whole and alone, so that a model can score it."""

from dataclasses import dataclass

import numpy as np

from headrace.fields.base import derived
from headrace.fields.documents import Documents
from headrace.fields.examples import Examples
from headrace.fields.tokens import PackedTokens
from headrace.order.draws import Keys
from headrace.samples.base import IGNORED, Cost, Made
from headrace.samples.kept_columns import objects
from headrace.samples.rows import Rows

_SECONDS_TO_TOKENISE = 1e-6  # for each token


@dataclass(frozen=True, kw_only=True)
class _WholeRows(PackedTokens):
    """`input_ids` and `labels` have an int32 array for each row, of any length, with the tokens that training packs."""

    narrow = ()  # type: ignore[assignment]
    packs_rows, padding = False, {"input_ids": None, "labels": None}

    @derived
    def cost(self) -> Cost:
        return Cost(self.max_length * _SECONDS_TO_TOKENISE, 8 * self.max_length)

    def make(self, rows: Rows, keys: Keys) -> Made:
        flat, ends, bad = self._pack_whole(self.tokenised(rows))
        arrays = {name: objects(np.split(flat[name], ends[:-1])) for name in self.padding}
        empty = [place for place, labels in enumerate(arrays["labels"]) if (labels == IGNORED).all()]
        return Made(arrays, dict.fromkeys(empty, "it has no token to score") | bad)


@dataclass(frozen=True, kw_only=True)
class WholeDocuments(Documents, _WholeRows):
    is_thread_safe, tokenises, gil_share = True, False, 1.0


@dataclass(frozen=True, kw_only=True)
class WholeExamples(Examples, _WholeRows):
    is_thread_safe, tokenises, gil_share, keeps_rows_whole = True, False, 1.0, False
