"""The field of supervised fine-tuning: whole examples packed into sequences, with labels on the responses only."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from headrace.errors import BadRow, HeadraceError
from headrace.fields.base import column_of
from headrace.fields.tokens import OUTSIDE, PackedTokens
from headrace.lake.schema import is_list, type_name
from headrace.samples.base import IGNORED, Batch, Runs, SplitTable
from headrace.samples.rows import Rows, list_lengths
from headrace.samples.tokenised import FLAW, IDS, LABELS
from headrace.text import chat

_MEDIA = re.compile("image|audio|video")


class _Example(NamedTuple):
    """A bad row has a `flaw`. If it has no tokens, it stands for one."""

    ids: list[int] = [0]
    labels: list[int] = [IGNORED]
    flaw: str | None = None


@dataclass(frozen=True, kw_only=True)
class Examples(PackedTokens):
    """Reads the messages in `column` if that is named, and otherwise a prompt and a response, each text or ids."""

    column: str = column_of("messages", optional=True)
    prompt: str = column_of("prompt", optional=True)
    response: str = column_of("response", optional=True)

    keeps_rows_whole = is_thread_safe = tokenises = True
    gil_share = 0.5

    def with_columns(self, named: Mapping[str, str]) -> Self:
        if self.column or "messages" in named:
            return replace(self, column=self.column or named["messages"])
        return super().with_columns({"prompt": "prompt", "response": "response", **named})

    def _check_column(self, table: SplitTable, role: str) -> bool:
        if role != "messages":
            return super()._check_column(table, role)
        kind = table.type_of(self.column)
        if not (is_list(kind) and pa.types.is_struct(item := kind.value_type) and {"role", "content"} <= {*item.names}):
            raise HeadraceError(
                f"{self.quoted(role)} holds {type_name(kind)}, not lists of messages with a role and a content."
            )
        return False

    def open(self, table: SplitTable, training: Self | None) -> Self:
        field = super().open(table, training)
        if self.column and not field.vocabulary.chat_template:
            raise HeadraceError(
                f"data.columns.messages needs a chat template, which text.tokenizer={self.tokenizer or 'null'} lacks. "
                "Name an instruction-tuned model's tokenizer, or a folder with a chat_template.jinja beside yours."
            )
        return field

    def _examples(self, rows: Rows) -> list[_Example]:
        if self.column:
            return list(map(self._conversation, rows.column(self.column).to_pylist()))
        prompts = self._ids(rows.column(self.prompt), add_special_tokens=True)
        responses = self._ids(rows.column(self.response), add_special_tokens=False)
        return list(map(self._answered, prompts, responses))

    def _ids(self, column: pa.Array, *, add_special_tokens: bool) -> list[Any]:
        cells = column.to_pylist()
        if column.type != pa.large_string():
            return cells
        texts = [cell or "" for cell in cells]
        encodings = self.encoder.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [None if cell is None else encoding.ids for cell, encoding in zip(cells, encodings, strict=True)]

    def _answered(self, prompt: list[int] | None, response: list[int] | None) -> _Example:
        if prompt is None or response is None:
            return _Example(flaw=f"it has no {'prompt' if prompt is None else 'response'}")
        if None in prompt or None in response:
            return _Example(flaw=OUTSIDE)
        if (eos_id := self.eos_id) is not None and response[-1:] != [eos_id]:
            response = [*response, eos_id]
        return _Example(prompt + response, [IGNORED] * len(prompt) + response)

    def _conversation(self, messages: list[Any] | None) -> _Example:
        try:
            ids, is_response = chat.encode(self.vocabulary, self.encoder, messages)
        except BadRow as flaw:
            return _Example(flaw=str(flaw))
        return _Example(ids.tolist(), np.where(is_response, ids, IGNORED).tolist(), self._lost_media(messages or []))

    def _lost_media(self, messages: list[Any]) -> str | None:
        """The template would put a placeholder for a part that is no text, and the model would get nothing for it."""
        parts = [part for own in messages if isinstance(own["content"], list) for part in own["content"]]
        kinds = [str(part.get("type")) for part in parts if isinstance(part, dict)]
        if kind := next((kind for kind in kinds if _MEDIA.search(kind)), None):
            return f"it has a part of type {kind}, but task=sft makes only tokens. Use task=raw with your `collate`"
        return None

    def tokenise(self, rows: Rows) -> pa.Table:
        """An id outside the vocabulary becomes −1."""
        examples = self._examples(rows)
        offsets = np.cumsum([0, *(len(example.ids) for example in examples)])
        ids = np.fromiter(chain.from_iterable(example.ids for example in examples), np.int64)
        labels = np.fromiter(chain.from_iterable(example.labels for example in examples), np.int64)
        ids[(ids < 0) | (ids >= self._id_limit)] = -1
        return pa.table(
            {
                IDS: pa.LargeListArray.from_arrays(offsets, ids.astype(np.int32)),
                LABELS: pa.LargeListArray.from_arrays(offsets, labels.astype(np.int32)),
                FLAW: pa.array([example.flaw for example in examples], pa.large_string()),
            }
        )

    def lengths(self, rows: Rows) -> np.ndarray:
        return list_lengths(self.tokenised(rows).column(IDS))

    def pack(self, rows: Rows, runs: Runs, arrays: Batch) -> dict[int, str]:
        rows = self.tokenised(rows).take(runs.places)
        ids, labels = rows.column(IDS), rows.column(LABELS)
        if not np.array_equal(list_lengths(ids), runs.counts):
            raise HeadraceError("An example no longer has the length that was counted. Is the chat template random?")
        outside = self._write(runs, ids.flatten().to_numpy(), labels.flatten().to_numpy(), arrays)
        return dict.fromkeys(outside.tolist(), OUTSIDE) | rows.reasons(FLAW)

    def recipe(self) -> dict[str, Any]:
        template = self.vocabulary.chat_template
        digest = template and sha256(repr((template, self.vocabulary.named_tokens)).encode()).hexdigest()[:12]
        return super().recipe() | {"the chat template": digest}
