"""Turns chats into examples: the ids of what the chat template renders, with labels on the assistant's answers."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from headrace.errors import BadRow
from headrace.text.answers import AnswerFinder
from headrace.text.chat_template import ChatTemplate, Span
from headrace.text.example import Example
from headrace.text.messages import Chat
from headrace.text.omissions import check_nothing_is_left_out
from headrace.text.vocabulary import Vocabulary

_KEPT_ENCODERS = 4  # in a process
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_CHATS_AT_ONCE = 256  # an encoding with offsets takes about 100 bytes a token


class ChatEncoder:
    """Renders and tokenises chats. One that cannot be trained on gives an example with a `flaw`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        tokenizer = vocabulary.new_tokenizer()
        tokenizer.post_processor = None  # which adds nothing here, but may trim the spaces from a token's offsets
        added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}

        def finder(source: str) -> AnswerFinder:
            return AnswerFinder(ChatTemplate(source, dict(vocabulary.named_tokens)), added)

        self._tokenizer, self._finder = tokenizer, finder(str(vocabulary.chat_template))
        self._finder_with_tools = finder(vocabulary.tool_template) if vocabulary.tool_template else self._finder
        self.known_words = self._finder.template.words | self._finder_with_tools.template.words

    def encode(self, chats: Sequence[Chat]) -> list[Example]:
        pieces = (chats[start : start + _CHATS_AT_ONCE] for start in range(0, len(chats), _CHATS_AT_ONCE))
        return [example for piece in pieces for example in self._encode(piece)]

    def _encode(self, chats: Sequence[Chat]) -> list[Example]:
        examples, rendered = {}, {}
        for place, chat in enumerate(chats):
            try:
                rendered[place] = self.render(chat)
            except BadRow as flaw:
                examples[place] = Example.bad(str(flaw))
        # As in transformers, the tokenizer adds nothing: a template prints its own BOS.
        encodings = self._tokenizer.encode_batch([text for text, _ in rendered.values()], add_special_tokens=False)
        for (place, (_, spans)), encoding in zip(rendered.items(), encodings, strict=True):
            examples[place] = Example.labelled(encoding.ids, _overlapping(encoding.offsets, spans))
        return [examples[place] for place in range(len(chats))]

    def render(self, chat: Chat) -> tuple[str, list[Span]]:
        """The text, and the spans of it that are to be learned. Raises `BadRow`."""
        finder = self._finder_with_tools if chat.tools else self._finder
        chat = finder.template.adapted(chat)
        text, spans = finder.find(chat)
        if _HALF_A_CHARACTER.search(text):
            raise BadRow("its JSON has half of a surrogate pair, which is no character")
        learned = "".join(text[start:end] for start, end in spans)
        check_nothing_is_left_out(finder.template, chat, learned, text)
        return text, spans


@lru_cache(_KEPT_ENCODERS)
def shared_encoder(vocabulary: Vocabulary) -> ChatEncoder:
    """One for all of a pipeline's sources, since each holds a tokenizer."""
    return ChatEncoder(vocabulary)


def _overlapping(offsets: list[Span], spans: list[Span]) -> np.ndarray:
    """Which tokens have a character in one of the spans."""
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    is_inside = np.zeros(len(starts), bool)
    for start, end in spans:
        if start < end:
            is_inside[ends.searchsorted(start, "right") : starts.searchsorted(end)] = True
    return is_inside
