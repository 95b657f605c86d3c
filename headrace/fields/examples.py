"""The field of supervised fine-tuning: whole examples packed into sequences, with labels on the responses only."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any, Self

import numpy as np
import pyarrow as pa

from headrace.config.section import is_template
from headrace.errors import HeadraceError, first_line
from headrace.fields import example_columns
from headrace.fields.base import column_of, derived, found, setting
from headrace.fields.example_rows import ExampleReader
from headrace.fields.tokens import OUTSIDE, PackedTokens
from headrace.lake import marks
from headrace.samples.base import IGNORED, Batch, Runs, SplitTable
from headrace.samples.rows import Rows, list_lengths
from headrace.samples.tokenised import FLAW, HAS_LABEL, IDS
from headrace.text.chat import ChatEncoder, shared_encoder
from headrace.text.chat_template import ChatTemplate
from headrace.urls import redact_url

log = logging.getLogger("headrace")


@dataclass(frozen=True, kw_only=True)
class Examples(PackedTokens):
    """Reads a chat, a prompt and a response, or ready ids. A column that is not named is found by its usual name."""

    column: str = column_of("messages", optional=True)
    prompt: str = column_of("prompt", optional=True)
    response: str = column_of("response", optional=True)
    tools: str = column_of("tools", optional=True)
    system: str = column_of("system", optional=True)
    input_ids: str = column_of("input_ids", optional=True)
    labels: str = column_of("labels", optional=True)
    chat_template: str | None = setting("text.chat_template")  # a file or its text; once it is open, the text
    read: Mapping[str, str] = found()  # the column of each role that it reads
    json_parts: Mapping[str, Mapping[marks.Path, str]] = found()  # the `marks` of each role's column

    keeps_rows_whole = is_thread_safe = tokenises = finds_columns = True
    gil_share = 0.5

    def columns_if_present(self) -> tuple[str, ...]:
        return example_columns.candidates(self.columns(), self.data_prefix)

    def open(self, table: SplitTable, training: Self | None) -> Self:
        read = example_columns.chosen(self.columns(), table.index.schema, self.data_prefix)
        json_parts = {role: marks.marks_of(table.source_field(column)) for role, column in read.items()}
        field = PackedTokens.open(replace(self, read=read, json_parts=json_parts), table, training)
        if self.chat_template:
            source = training.chat_template if training else _template_text(self.chat_template, table)
            vocabulary = replace(field.vocabulary, chat_template=source, tool_template=None)
            field = replace(field, chat_template=source, vocabulary=vocabulary)
        kinds = {role: table.type_of(read[role]) for role in ("messages", "prompt", "response") if role in read}
        holds = {example_columns.holds(kind, role) for role, kind in kinds.items()}
        field._check_needs(holds)
        return replace(field, holds_text=bool(holds - {"ids"}))

    def _check_column(self, table: SplitTable, role: str) -> bool:
        return False  # `open` checks the columns together, and finds out whether they hold text

    def _check_needs(self, holds: set[str | None]) -> None:
        """Raises if what the columns hold needs a tokenizer, an end token or a template that is missing."""
        role, column = next(iter(self.read.items()))
        quoted = f"{self.data_prefix}columns.{role}={column}"
        if holds - {"ids"} and not self.tokenizer:
            raise HeadraceError(
                f"{quoted} holds text, so it needs a text.tokenizer: your model's Hugging Face name, such as "
                "HuggingFaceTB/SmolLM2-135M-Instruct, or a folder."
            )
        if "messages" in holds and not self.vocabulary.chat_template:
            raise HeadraceError(
                f"{quoted} needs a chat template, which text.tokenizer={self.tokenizer} lacks. Name an "
                "instruction-tuned model's tokenizer, or set text.chat_template."
            )
        if "text" in holds and "messages" not in holds and self.eos_id is None:
            raise HeadraceError("text.tokenizer has no end token to close a text with. Give its id as text.eos_id.")
        if self.is_validation:
            return
        for_tools = self.vocabulary.tool_template or self.vocabulary.chat_template or ""
        template = ChatTemplate(for_tools, dict(self.vocabulary.named_tokens))
        if "messages" in holds and "tools" in self.read and template.drops_tools:
            log.warning(
                f"The chat template prints no tools, so the column {self.read['tools']} has no effect. Unless the "
                "messages list them, set text.chat_template to one that does."
            )
        if self.chat_template and "messages" not in holds:
            log.warning("text.chat_template has no effect on prompts, responses and ids that are not messages.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "chat_encoder"}

    @derived
    def chat_encoder(self) -> ChatEncoder:
        return shared_encoder(self.vocabulary)

    def tokenise(self, rows: Rows) -> pa.Table:
        columns = {role: rows.column(name) for role, name in self.read.items()}
        examples = ExampleReader(self, columns, names_system=bool(self.system)).examples()
        offsets = np.cumsum([0, *(len(example.ids) for example in examples)])
        ids = np.concatenate([np.empty(0, np.int64), *(example.ids for example in examples)])
        has_label = np.concatenate([np.empty(0, bool), *(example.has_label for example in examples)])
        return pa.table(
            {
                IDS: pa.LargeListArray.from_arrays(offsets, self._compact(ids)),
                HAS_LABEL: pa.LargeListArray.from_arrays(offsets, has_label),
                FLAW: pa.array([example.flaw for example in examples], pa.large_string()),
            }
        )

    def lengths(self, rows: Rows) -> np.ndarray:
        return list_lengths(self.tokenised(rows).view(IDS))

    def pack(self, rows: Rows, runs: Runs, arrays: Batch) -> dict[int, str]:
        rows = self.tokenised(rows).take(runs.places)
        ids, has_label = rows.column(IDS), rows.column(HAS_LABEL)
        if not np.array_equal(list_lengths(ids), runs.counts):
            raise HeadraceError("An example no longer has the length that was counted. Is the chat template random?")
        ids, has_label = (lists.flatten().to_numpy(zero_copy_only=False) for lists in (ids, has_label))
        outside = self._write(runs, ids, np.where(has_label, ids.astype(np.int32), IGNORED), arrays)
        return dict.fromkeys(outside.tolist(), OUTSIDE) | rows.reasons(FLAW)

    def recipe(self) -> dict[str, Any]:
        """A template counts by its content, wherever it came from."""
        recipe, vocabulary = super().recipe(), self.vocabulary
        del recipe["text.chat_template"]
        templates = {"the chat template": vocabulary.chat_template, "the template for tools": vocabulary.tool_template}
        for name, template in templates.items():
            recipe[name] = template and sha256(repr((template, vocabulary.named_tokens)).encode()).hexdigest()[:12]
        recipe |= {f"{self.data_prefix}columns.{role}": self.read.get(role) for role in example_columns.ROLES}
        return recipe | {"the system column is for every chat": bool(self.system)}


def _template_text(given: str, table: SplitTable) -> str:
    if is_template(given):
        return given
    try:
        text = bytes(table.storage.read(given)).decode()
    except (OSError, UnicodeError) as error:
        raise HeadraceError(
            f"Cannot read text.chat_template={redact_url(given)}: {first_line(error)} Give a Jinja file, or its text."
        ) from None
    if not is_template(text):
        raise HeadraceError(f"text.chat_template={redact_url(given)} holds no Jinja template.")
    return text
