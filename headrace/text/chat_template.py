"""Renders chats with a template, after bringing them to the form that the template takes.

Templates differ in that, and do not say so: one wants a call's arguments as JSON text, another content in parts. To
find out, a small *trial* chat is rendered once, and searched for a made-up word that it has in the place in question.
"""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any

from headrace.errors import BadRow, first_line
from headrace.text.messages import END_OF_THOUGHTS, THOUGHTS, Chat, Message

Span = tuple[int, int]  # of characters

_MARKS_ANSWERS = re.compile(r"{%[-+]?\s*generation\s*[-+]?%}")
_TODAY = datetime(2025, 1, 1)  # for a template that prints the date, since a batch must not depend on the clock
_TRIAL, _QUESTION = "TrialText", "TrialQuestion"
_CALL_ID = "call00001"  # Mistral's templates insist on nine letters and digits
_ABSENT = object()


class ChatTemplate:
    """A Jinja template, and what trials have shown of it. `named_tokens` are its variables such as `eos_token`."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self._source, self._named_tokens = _with_fixed_date(source), named_tokens
        self.marks_answers = bool(_MARKS_ANSWERS.search(source))
        self.words = frozenset(re.findall(r"""(?<=['"])\w+(?=['"])""", source))  # that it has in quotes
        self._prints: dict[tuple[str, bool], bool | None] = {}
        self._drops_calls: dict[tuple[bool, bool], bool] = {}

    def render(self, chat: Chat, *, add_generation_prompt: bool = False) -> str:
        return self._render(chat, add_generation_prompt=add_generation_prompt)[0]

    def render_marked(self, chat: Chat) -> tuple[str, list[Span]]:
        """The text, and the spans of it that the template has marked with `{% generation %}`."""
        return self._render(chat, return_assistant_tokens_mask=True)

    def _render(self, chat: Chat, **options: bool) -> tuple[str, list[Span]]:
        from transformers.utils.chat_template_utils import render_jinja_template

        values: dict[str, Any] = {**self._named_tokens, **(chat.variables or {}), "tools": chat.tools, **options}
        try:
            result: Any = render_jinja_template([chat.messages], chat_template=self._source, **values)
        except Exception as error:  # a template may raise anything, and many check the order of the roles
            raise BadRow(f"the chat template refuses it: {first_line(error).rstrip('.')}") from None
        (text,), marked = result
        return text, marked[0] if marked else []

    def adapted(self, chat: Chat) -> Chat:
        """The chat as this template takes it. What the template prints well as it is stays as it is."""
        chat = chat._replace(messages=[self._adapted(message) for message in chat.messages])
        if chat.messages[0]["role"] == "system" and self._after_moved_system is not None:
            return self._with_system_in_last_question(chat, self._after_moved_system)
        return chat

    def _with_system_in_last_question(self, chat: Chat, separator: str) -> Chat:
        system, *messages = chat.messages
        questions = [turn for turn, message in enumerate(messages) if message["role"] == "user"]
        if not questions:
            return chat
        question = messages[questions[-1]]
        joined = self.content("user", text_of(system) + separator + text_of(question))
        messages[questions[-1]] = question | {"content": joined}
        return chat._replace(messages=messages, answers=[turn - 1 for turn in chat.answers])

    @cached_property
    def _after_moved_system(self) -> str | None:
        """What is between the system message and the last question, if they are printed only while it is unanswered.

        Mistral's older templates do that, so their models would see at inference what they never saw in training.
        """
        asked = self._around("system", self.content("system", _TRIAL))
        answered = self._tried([*asked, {"role": "assistant", "content": self.content("assistant", "x")}])
        if answered is None or _TRIAL in answered:
            return None
        between = re.search(rf"{_TRIAL}(\s*){_QUESTION}", self._tried(asked) or "")
        return between[1] if between else None

    def _adapted(self, message: Message) -> Message:
        role, content = message["role"], message.get("content")
        if role == "developer" and not any(self._prints_content(role, in_parts) for in_parts in (False, True)):
            message = message | {"role": (role := "system")}  # of which it is OpenAI's newer name
        if role == "assistant":
            message = self._with_thoughts_adapted(message)
        is_usual = role in ("system", "user", "assistant")
        if not is_usual and self._prints_content(role, False) is False and not self._prints_content(role, True):
            raise BadRow(f"the chat template leaves out messages of the role {role}. Set text.chat_template")
        if "tool_calls" in message:
            message = self._with_calls_adapted(message)
            if not content:
                return message
        return message if content is None else message | {"content": self.content(role, content)}

    def content(self, role: str, content: Any) -> Any:
        """Text or parts, whichever the template takes. Many would print parts as Python spells a list."""
        if isinstance(content, str):
            needs_parts = not self._prints_content(role, False) and self._prints_content(role, True)
            return [{"type": "text", "text": content}] if needs_parts else content
        if not is_text_in_parts(content):
            # A list is then a tool's result, or has parts of other types that the template knows.
            is_taken = self._prints_results if role == "tool" else isinstance(content, list)
            return content if is_taken else self.content(role, json.dumps(content, ensure_ascii=False, default=str))
        return content if self._prints_content(role, True) else "".join(part["text"] for part in content)

    def _with_thoughts_adapted(self, message: Message) -> Message:
        """Gives the thoughts the name under which the template looks for them."""
        stored = [name for name in THOUGHTS if message.get(name) and isinstance(message[name], str)]
        if not stored or not self._names_of_thoughts or END_OF_THOUGHTS in text_of(message):
            return message
        if any(name in self._names_of_thoughts for name in stored):
            return message
        return message | {self._names_of_thoughts[0]: message[stored[0]]}

    @cached_property
    def _names_of_thoughts(self) -> list[str]:
        """The fields that it prints as thoughts. Some templates do so only beside a call."""
        answers = [{"role": "assistant", "content": self.content("assistant", "x")}, self._calling("x")]
        return [
            name
            for name in THOUGHTS
            if any(_shows_trial(self._tried([self._question, answer | {name: _TRIAL}])) for answer in answers)
        ]

    @property
    def is_for_reasoning(self) -> bool:
        """Whether it knows thoughts, in tags or in a field."""
        return "think>" in self._source or bool(self._names_of_thoughts)

    def drops_calls(self, *, several: bool, beside_text: bool) -> bool:
        """Whether a call of such a message is left out. gpt-oss's template, for one, prints only the first."""
        if (several, beside_text) not in self._drops_calls:
            arguments = [_TRIAL, _TRIAL] if several else [_TRIAL]
            said = {"content": self.content("assistant", "x")} if beside_text else {}
            text = self._tried([self._question, self._calling(*arguments) | said])
            self._drops_calls[several, beside_text] = text is not None and text.count(_TRIAL) < len(arguments)
        return self._drops_calls[several, beside_text]

    @property
    def drops_tools(self) -> bool:
        """Whether it leaves out the schemas of a chat's tools."""
        function = {"name": _TRIAL, "description": "x", "parameters": {"type": "object", "properties": {}}}
        text = self._tried([self._question], [{"type": "function", "function": function}])
        return text is not None and _TRIAL not in text

    def _with_calls_adapted(self, message: Message) -> Message:
        if not (forms := self._forms_of_calls):
            # `omissions` finds out if the calls are left out.
            return message if message.get("content") else message | {"content": self.content("assistant", "")}
        as_text, blanks = forms
        if as_text:
            message = message | {"tool_calls": list(map(_with_arguments_as_text, message["tool_calls"]))}
        if not (content := message.get("content", _ABSENT)) or content is _ABSENT:
            return _with_content(message, content if content in blanks else blanks[0])
        return message

    @cached_property
    def _forms_of_calls(self) -> tuple[bool, list[Any]] | None:
        """Whether arguments must be JSON text, and each content with which a message of only calls is printed well."""
        for as_text in (False, True):
            call = _with_arguments_as_text(_trial_call(_TRIAL)) if as_text else _trial_call(_TRIAL)
            blanks = []
            for blank in (_ABSENT, "", [], None):
                message = _with_content({"role": "assistant", "tool_calls": [call]}, blank)
                text = self._tried([self._question, message])
                is_spelled = blank in ([], None) and str(blank) in str(text).rpartition(_QUESTION)[2]
                if _shows_trial(text) and not is_spelled:
                    blanks.append(blank)
            if blanks:
                return as_text, blanks
        return None

    @cached_property
    def _prints_results(self) -> bool:
        """Whether a tool's result may be any JSON value."""
        return _shows_trial(self._tried(self._around("tool", {"value": _TRIAL})))

    def _prints_content(self, role: str, in_parts: bool) -> bool | None:
        """Whether it prints such a message's text well, or None if it refuses the message."""
        if (role, in_parts) not in self._prints:
            text = self._tried(self._around(role, [{"type": "text", "text": _TRIAL}] if in_parts else _TRIAL))
            is_spelled = in_parts and text is not None and f'"text": "{_TRIAL}"' in text
            self._prints[role, in_parts] = None if text is None else _shows_trial(text) and not is_spelled
        return self._prints[role, in_parts]

    def _around(self, role: str, content: Any) -> list[Message]:
        """The shortest chat in which templates accept such a message."""
        message = {"role": role, "content": content}
        if role == "user":
            return [message]
        if role in ("system", "developer"):
            return [message, self._question]
        if role == "assistant":
            return [self._question, message]
        return [self._question, self._calling("x"), message | {"name": "trial", "tool_call_id": _CALL_ID}]

    def _calling(self, *arguments: str) -> Message:
        """A trial's message with a call for each argument."""
        calls = [_trial_call(argument) for argument in arguments]
        return self._with_calls_adapted({"role": "assistant", "content": "", "tool_calls": calls})

    @property
    def _question(self) -> Message:
        return {"role": "user", "content": self.content("user", _QUESTION)}

    def _tried(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> str | None:
        """The text of a trial, or None if the template refuses it."""
        try:
            return self.render(Chat(messages, [], tools))
        except BadRow:
            return None


def is_text_in_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(own, dict) and own.get("type") == "text" for own in content)


def text_of(message: Message) -> str:
    """Its content if that is text, or the texts of its parts."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content) if is_text_in_parts(content) else ""


def _shows_trial(text: str | None) -> bool:
    """Whether the trial's text is printed, and not within Python's spelling of a dict."""
    return text is not None and _TRIAL in text and f"': '{_TRIAL}'" not in text


def _trial_call(value: str) -> dict[str, Any]:
    return {"type": "function", "id": _CALL_ID, "function": {"name": "trial", "arguments": {"value": value}}}


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _with_content(message: Message, content: Any) -> Message:
    if content is _ABSENT:
        return {name: value for name, value in message.items() if name != "content"}
    return message | {"content": content}


def _with_fixed_date(source: str) -> str:
    """Puts a macro in place of transformers' `strftime_now`, since a template can be given no function."""
    if "strftime_now" not in source:
        return source
    directives = sorted(set(re.findall(r"%-?[A-Za-z]", source)))
    filters = "".join(f" | replace('{own}', {json.dumps(_TODAY.strftime(own))})" for own in directives)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source
