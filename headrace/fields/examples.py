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
from headrace.samples.rows import Rows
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

    keeps_rows_whole, gil_share, is_thread_safe = True, 1.0, True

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

    def lengths(self, rows: Rows) -> np.ndarray:
        return np.array([len(example.ids) for example in self._examples(rows)])

    def pack(self, rows: Rows, runs: Runs, arrays: Batch) -> dict[int, str]:
        examples = self._examples(rows)
        examples = [examples[place] for place in runs.places.tolist()]
        if [len(example.ids) for example in examples] != runs.counts.tolist():
            raise HeadraceError("An example no longer has the length that was counted. Is the chat template random?")
        ids = np.fromiter(chain.from_iterable(example.ids for example in examples), np.int64)
        labels = np.fromiter(chain.from_iterable(example.labels for example in examples), np.int64)
        bad = dict.fromkeys(self._write(runs, ids, labels, arrays).tolist(), OUTSIDE)
        return bad | {run: example.flaw for run, example in enumerate(examples) if example.flaw}

    def recipe(self) -> dict[str, Any]:
        template = self.vocabulary.chat_template
        digest = template and sha256(repr((template, self.vocabulary.named_tokens)).encode()).hexdigest()[:12]
        return super().recipe() | {"the chat template": digest}
