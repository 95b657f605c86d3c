"""Finds the assistant's answers in a rendered chat, each with the token that ends its turn.

A template may say where they are, with `{% generation %}`. Otherwise an answer is what its message adds after the
generation prompt. Comparing the renderings of ever longer beginnings of the chat would take quadratic time, and fail
for the many templates that print the last turn otherwise than earlier ones. So:

1. The chat is rendered again, with an *anchor*, a made-up word, in the message before each answer. That gives a place
   in the text shortly before the answer, whatever the template has done to earlier turns.
2. The few messages around the answer are rendered alone: up to the generation prompt, and then with the answer. What
   follows the anchor in these is matched with what follows it in the whole text.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import NamedTuple

from headrace.errors import BadRow
from headrace.text.chat_template import ChatTemplate, Span, is_text_in_parts, text_of
from headrace.text.messages import Chat, Message

_ANCHOR, _ANCHORS = "Zq7anchor{}qZ", re.compile(r"Zq7anchor(\d+)qZ")
_MARKER = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{1,60}\]"  # how templates spell their control tokens
_LONGEST_MARKER = 64
# Where in a message's text its anchor is tried. Some templates look at how a text starts or ends, and many trim it.
_PLACES: tuple[Callable[[str], int], ...] = (lambda text: len(text.rstrip()), lambda text: len(text) // 2)


class _Frame(NamedTuple):
    """What a template puts around an answer."""

    opening: str = ""  # the generation prompt
    closing: str = ""  # ends every answer
    trailer: str = ""  # follows the last message only, such as Phi-3's end token
    always_prompts: bool = False  # the trailer is a generation prompt that nobody asked for
    is_open: bool = False  # nothing closes an answer but the trailer, or the marker that comes next
    needs_stop: bool = False  # nor is there a trailer, so the last answer has no end at all


class AnswerFinder:
    """Finds answers under one template. A *marker* is a control token, such as `<|im_end|>` or `[INST]`."""

    def __init__(self, template: ChatTemplate, added_tokens: Collection[str]) -> None:
        self.template, self._added_tokens = template, added_tokens
        unusual = [own for own in added_tokens if own.strip() and not re.fullmatch(_MARKER, own)]
        self._marker = re.compile("|".join([*map(re.escape, sorted(unusual, key=len, reverse=True)), _MARKER]))
        self._next_marker = re.compile(rf"\s*({self._marker.pattern})")

    def find(self, chat: Chat) -> tuple[str, list[Span]]:
        """The text of a chat that the template has `adapted`, and the spans of the answers that are to be learned."""
        if self.template.marks_answers:
            return self._as_marked(chat)
        text = self.template.render(chat)
        spans, last = self._inferred(chat, text), len(chat.messages) - 1
        moved = self._moved_texts(chat, text, spans)
        if last in spans and self._frame.needs_stop:
            text += self._stop(chat, text)
            spans[last] = spans[last][0], len(text)
        return text, [*(spans[turn] for turn in chat.answers), *moved]

    def _moved_texts(self, chat: Chat, text: str, spans: dict[int, Span]) -> list[Span]:
        """What answers say beside their calls, if the template prints that after the results, as Gemma 4's does."""
        said = {
            turn: text_of(chat.messages[turn]).strip() for turn in chat.answers if "tool_calls" in chat.messages[turn]
        }
        if not (moved := {turn for turn, own in said.items() if own not in text[slice(*spans[turn])]}):
            return []
        return list(self._by_own_text(chat, text, moved).values())

    def _by_own_text(self, chat: Chat, text: str, turns: set[int]) -> dict[int, Span]:
        """The spans of those of these answers whose text is printed as it is, found by an anchor at its end."""
        spans, closing = {}, self._frame.closing
        for turn, end in self._anchored(chat, text, turns)[1].items():
            if text.endswith(said := text_of(chat.messages[turn]).strip(), 0, end):
                spans[turn] = end - len(said), end + len(closing) if text.startswith(closing, end) else end
        return spans

    def _stop(self, chat: Chat, text: str) -> str:
        """The token that opens the message that would come next. In GLM's template, nothing else ends an answer."""
        role = "tool" if "tool_calls" in chat.messages[-1] else "user"
        following = {"role": role, "content": self.template.content(role, word := _ANCHOR.format(0))}
        *_, (_, _, excerpt) = _excerpts(chat.messages, range(len(chat.messages) - 1))
        longer = self.template.render(chat._replace(messages=[*excerpt, following])).rpartition(word)[0]
        ending = _longest_ending(text, longer)
        marker = self._next_marker.match(longer, longer.rfind(ending) + len(ending))
        return marker[1] if marker and marker[1] in self._added_tokens else ""

    def _as_marked(self, chat: Chat) -> tuple[str, list[Span]]:
        """Marks do not tell which message they belong to, so if some answers are not learned, inference tells that."""
        text, marked = self.template.render_marked(chat)
        marked = [self._with_turn_end(text, start, end) for start, end in marked if start < end]
        if len(chat.answers) == sum(message["role"] == "assistant" for message in chat.messages):
            return text, marked
        inferred = self._inferred(chat, text)
        wanted = [*(inferred[turn] for turn in chat.answers), *self._moved_texts(chat, text, inferred)]
        return text, [own for own in marked if any(start < own[1] and own[0] < end for start, end in wanted)]

    def _with_turn_end(self, text: str, start: int, end: int) -> Span:
        """Some templates close their mark before the token that ends the turn, which a model must learn too."""
        answer = text[start:end].rstrip()[-_LONGEST_MARKER:]
        is_closed = any(marker.end() == len(answer) for marker in self._marker.finditer(answer))
        if not is_closed and (following := self._next_marker.match(text, end)):
            return start, following.end() if self._frame.is_open or following[1] in self._frame.closing else end
        return start, end

    def _inferred(self, chat: Chat, text: str) -> dict[int, Span]:
        """The span of each of the assistant's messages, by its offset.

        From the anchor at `base` on, the text is expected to repeat `asked`, the excerpt up to its generation prompt.
        The answer starts where that ends or differs. `end` and `before` are still those of the previous answer.
        """
        roles = [message["role"] for message in chat.messages]
        before_answers = {turn for turn in range(len(roles) - 1) if roles[turn] != "assistant" == roles[turn + 1]}
        anchored, places = self._anchored(chat, text, before_answers)
        greetings = self._greetings(chat, text)
        spans, end, before = {}, 0, ""
        for turn, anchor, excerpt in _excerpts(anchored.messages, places):
            if turn in greetings:
                _, end = spans[turn] = greetings[turn]
                continue
            base, word = places.get(anchor, 0), _ANCHOR.format(anchor) if anchor in places else ""
            asked = self._after(word, chat._replace(messages=excerpt[:-1]), add_generation_prompt=True)
            start = base + self._shared(asked, text, base)
            if not turn:  # no template renders a chat without messages
                start = text.find(self._frame.opening) + len(self._frame.opening)
            elif start < end:  # an earlier answer lies between, which the template has rewritten
                start = end + self._shared(asked[self._shared(asked, before) :], text, end)
            if excerpt[-2:-1] and excerpt[-2]["role"] == "tool" and text.startswith(self._frame.opening, start):
                start += len(self._frame.opening)  # some give no generation prompt after a result, and yet a heading
            if asked[-1:].isspace() and not text_of(excerpt[-1])[:1].isspace():
                while text[start : start + 1].isspace():  # the template's own, as in an empty block of thoughts
                    start += 1
            if turn + 1 == len(chat.messages):
                end = len(text.removesuffix(self._frame.trailer) if self._frame.always_prompts else text)
            else:
                before = self._after(word, chat._replace(messages=excerpt))
                end = self._end(before, text, base, start, places.get(turn + 1, len(text)))
            spans[turn] = start, end
        return spans

    def _greetings(self, chat: Chat, text: str) -> dict[int, Span]:
        """The spans of the plain answers before the first question. Many templates render no excerpt without one."""
        roles = [message["role"] for message in chat.messages]
        opening = chat.messages[: roles.index("user")] if "user" in roles else []
        turns = {turn for turn, own in enumerate(opening) if own["role"] == "assistant" and "tool_calls" not in own}
        spans = self._by_own_text(chat, text, turns) if turns else {}
        return {
            turn: (self._after_heading(text, start), self._past_next_marker(text, end) if self._frame.is_open else end)
            for turn, (start, end) in spans.items()
        }

    def _after_heading(self, text: str, start: int) -> int:
        """Where the generation prompt ends that precedes an answer's text. The tags between the two are learned."""
        opening = self._frame.opening.lstrip()
        marker = self._marker.match(opening)
        if not marker or (heading := text.rfind(marker[0], 0, start)) < 0:
            return start
        tags = text[heading + self._shared(opening, text, heading) : start]
        return start - len(tags.lstrip() if opening[-1].isspace() else tags)

    def _past_next_marker(self, text: str, end: int) -> int:
        """The end of an answer that nothing closes but the marker after it."""
        if marker := self._next_marker.match(text, end):
            end = marker.end()
            while self._frame.trailer and text[end : end + 1] == "\n":
                end += 1
        return end

    def _end(self, answered: str, text: str, base: int, start: int, limit: int) -> int:
        """Where an answer ends that other messages follow. `answered` is what follows `base` if none does."""
        frame = self._frame
        own = answered.removesuffix(frame.trailer)
        if text.startswith(own, base):
            end = base + len(own)
        else:  # its thoughts are gone, for one, but its end is as it was
            region = text[start:limit]
            if not (ending := _longest_ending(own, region)).strip() and not frame.is_open:
                raise BadRow(
                    "the chat template rewrites one of its answers beyond recognition. Mark the answers in a "
                    "text.chat_template with {% generation %}"
                )
            end = start + region.find(ending) + len(ending)
        return self._past_next_marker(text, end) if frame.is_open and answered.endswith(frame.trailer) else end

    def _anchored(self, chat: Chat, text: str, turns: set[int]) -> tuple[Chat, dict[int, int]]:
        """The chat with anchors in some turns, and their places in `text`. It has none if they change the rest."""
        for place in _PLACES:
            messages = [_with_anchor(own, n, place) if n in turns else own for n, own in enumerate(chat.messages)]
            try:
                pieces = _ANCHORS.split(self.template.render(anchored := chat._replace(messages=messages)))
            except BadRow:
                continue
            if "".join(pieces[::2]) == text:
                places, length = {}, 0
                for piece, turn in zip(pieces[::2], pieces[1::2], strict=False):
                    places[int(turn)] = length = length + len(piece)
                return anchored, places
        return chat, {}

    def _after(self, anchor: str, chat: Chat, **options: bool) -> str:
        """What follows `anchor` in the rendered chat, or all of that if there is no anchor, without other anchors."""
        text = self.template.render(chat, **options) if chat.messages else ""
        return _ANCHORS.sub("", text.rpartition(anchor)[2] if anchor else text)

    def _shared(self, one: str, other: str, offset: int = 0) -> int:
        """The length of what `one` and `other[offset:]` both begin with. It never ends inside a marker."""
        if other.startswith(one, offset):
            return len(one)
        length = bisect_left(range(1, len(one) + 1), True, key=lambda size: not other.startswith(one[:size], offset))
        near = self._marker.finditer(one, max(0, length - _LONGEST_MARKER), length + _LONGEST_MARKER)
        return next((marker.start() for marker in near if marker.start() < length < marker.end()), length)

    @cached_property
    def _frame(self) -> _Frame:
        """Compares what is printed between the texts of trial chats of one, two and three messages."""
        words, roles = [_ANCHOR.format(turn) for turn in range(3)], ("user", "assistant", "user")
        messages = [{"role": role, "content": self.template.content(role, words[n])} for n, role in enumerate(roles)]

        def following(turn: int, count: int, **options: bool) -> str:
            """What follows a message's text, up to the next one's, in a chat of `count` messages."""
            text = self.template.render(Chat(messages[:count], []), **options)
            return _ANCHORS.split(text.rpartition(words[turn])[2])[0]

        try:
            plain, prompted = following(0, 1), following(0, 1, add_generation_prompt=True)
            heading, ending, between = following(0, 2), following(1, 2), following(1, 3)
        except BadRow:
            return _Frame()
        after_end = ending[marker.end() :].lstrip() if (marker := self._next_marker.match(ending)) else ""
        if plain == prompted == heading and after_end and heading.endswith(after_end):
            return _Frame(after_end, ending.removesuffix(after_end), trailer=after_end, always_prompts=True)
        opening = prompted[self._shared(plain, prompted) : self._shared(prompted, heading)]
        closing = ending[: self._shared(ending, between)]
        trailer = ending[len(closing) :]
        return _Frame(opening, closing, trailer, is_open=not closing.strip(), needs_stop=not ending.strip())


def _excerpts(messages: list[Message], anchors: Collection[int]) -> Iterator[tuple[int, int, list[Message]]]:
    """Yields each of the assistant's turns, the last anchor before it or -1, and a short chat that ends with it.

    That has the system messages, the last question, and the calls whose results the turn follows.
    """
    opening = next(turn for turn, own in enumerate(messages) if own["role"] not in ("system", "developer"))
    anchor, question, answer, kept, first = -1, -1, -1, [], 0
    for turn, message in enumerate(messages):
        if message["role"] == "user":
            question = turn
        if turn in anchors and message["role"] != "assistant":
            anchor = turn
            if question >= 0:
                kept, first = [*messages[:opening], messages[question]], max(question + 1, answer)
        if message["role"] == "assistant":
            answer = turn
            yield turn, anchor, kept + messages[first : turn + 1]


def _longest_ending(text: str, other: str) -> str:
    """The longest end of `text` that is somewhere in `other`."""
    length = bisect_left(range(1, len(text) + 1), True, key=lambda length: text[-length:] not in other)
    return text[len(text) - length :]


def _with_anchor(message: Message, turn: int, place: Callable[[str], int]) -> Message:
    def anchored(text: str) -> str:
        return text[: place(text)] + _ANCHOR.format(turn) + text[place(text) :]

    content = message.get("content")
    if isinstance(content, str):
        return message | {"content": anchored(content)}
    if content and is_text_in_parts(content):
        return message | {"content": [*content[:-1], content[-1] | {"text": anchored(content[-1]["text"])}]}
    return message
