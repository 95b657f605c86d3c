"""Supervised fine-tuning: whole examples packed into sequences, with labels on the responses only."""

from collections.abc import Mapping
from hashlib import sha256
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from headrace.errors import BadRow, HeadraceError
from headrace.lake.schema import type_name
from headrace.samples.base import Batch, Context
from headrace.samples.packed import IGNORED, Runs
from headrace.samples.rows import Rows
from headrace.tasks.language import OUTSIDE, PackedLanguage
from headrace.text.chat import Chat, holds_messages
from headrace.text.column import check_tokens


class _Example(NamedTuple):
    ids: list[int]
    labels: list[int]
    flaw: str | None = None  # why its row is bad


def _bad(flaw: str) -> _Example:
    return _Example([0], [IGNORED], flaw)


class FineTuning(PackedLanguage):
    """Reads `data.columns.messages` if that is set, and otherwise a prompt and a response, each text or token ids."""

    optional_roles = ("messages", "prompt", "response")
    keeps_rows_whole = True

    @classmethod
    def columns_read(cls, named: Mapping[str, str]) -> dict[str, str | None]:
        roles = ["messages"] if "messages" in named else ["prompt", "response"]
        return {role: named.get(role, role) for role in roles}

    def __init__(self, context: Context) -> None:
        super().__init__(context, tokenises=True)
        self._names = {role: str(name) for role, name in self.columns_read(self.columns).items()}
        for role, name in self._names.items():
            self._check(context, role, context.index.schema.field(name).type)
        self._chat = Chat(self.vocabulary, self._config.tokenizer) if "messages" in self._names else None

    def _check(self, context: Context, role: str, kind: pa.DataType) -> None:
        setting = f"{context.settings.data.setting(f'columns.{role}')}={self._names[role]}"
        if role != "messages":
            if check_tokens(setting, kind, self._config):
                self._require_eos()
        elif not holds_messages(kind):
            raise HeadraceError(f"{setting} holds {type_name(kind)}, not lists of messages with a role and a content.")

    def _examples(self, rows: Rows) -> list[_Example]:
        if self._chat:
            return self._conversations(self._chat, rows.column(self._names["messages"]).to_pylist())
        prompts = self._ids(rows.column(self._names["prompt"]), add_special_tokens=True)
        responses = self._ids(rows.column(self._names["response"]), add_special_tokens=False)
        return list(map(self._answered, prompts, responses))

    def _ids(self, column: pa.Array, *, add_special_tokens: bool) -> list[Any]:
        cells = column.to_pylist()
        if column.type != pa.large_string():
            return cells
        encodings = self._tokenizer.encode_batch_fast(
            [cell or "" for cell in cells], add_special_tokens=add_special_tokens
        )
        return [None if cell is None else encoding.ids for cell, encoding in zip(cells, encodings, strict=True)]

    def _answered(self, prompt: list[int] | None, response: list[int] | None) -> _Example:
        if prompt is None or response is None:
            return _bad(f"it has no {'prompt' if prompt is None else 'response'}")
        if None in prompt or None in response:
            return _bad(OUTSIDE)
        if (eos_id := self.vocabulary.eos_id) is not None and response[-1:] != [eos_id]:
            response = [*response, eos_id]
        return _Example(prompt + response, [IGNORED] * len(prompt) + response)

    def _conversations(self, chat: Chat, conversations: list[Any]) -> list[_Example]:
        examples = []
        for messages in conversations:
            try:
                ids, is_response = chat.encode(self._tokenizer, messages)
                examples.append(_Example(ids.tolist(), np.where(is_response, ids, IGNORED).tolist()))
            except BadRow as flaw:
                examples.append(_bad(str(flaw)))
        return examples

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
