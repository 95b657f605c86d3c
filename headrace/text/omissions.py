"""Stops a chat of which the template has left out something that the model was meant to read or learn.

Templates are written for inference, and drop without a word what they have no place for. They also trim and escape
text. So a text that is not found counts as left out only if changing it does not change the rendered chat.
"""

from headrace.errors import BadRow
from headrace.text.chat_template import ChatTemplate, text_of
from headrace.text.messages import END_OF_THOUGHTS, THOUGHTS, Chat, Message


def check_nothing_is_left_out(template: ChatTemplate, chat: Chat, learned: str, text: str) -> None:
    """Takes a chat that the template has `adapted`, the text that has labels, and the whole text. Raises `BadRow`."""
    for turn in chat.answers:
        _check_calls(template, chat.messages[turn], learned)
    for turn, message in enumerate(chat.messages):
        if message["role"] in ("system", "developer") and text_of(message).strip() not in text:
            changed = message | {"content": template.content(message["role"], "x" + text_of(message))}
            if _makes_no_difference(template, chat, turn, changed):
                raise BadRow(
                    f"the chat template leaves out its {message['role']} message at position {turn}. Join that to "
                    "another message in `prepare`, or set text.chat_template"
                )
    _check_last_thoughts(template, chat, text)


def _check_calls(template: ChatTemplate, answer: Message, learned: str) -> None:
    names = [call["function"]["name"] for call in answer.get("tool_calls", ())]
    if not names:
        return
    beside_text = bool(text_of(answer))
    missing = [name for name in names if name not in learned]
    # A name is no proof of a call, since an answer may have the same word.
    if missing or template.drops_calls(several=False, beside_text=beside_text):
        raise BadRow(
            f"the chat template leaves out its call of the tool {(missing or names)[0]}. Set text.chat_template to "
            "one that prints tool calls"
        )
    if len(names) > 1 and template.drops_calls(several=True, beside_text=beside_text):
        raise BadRow(
            f"the chat template prints only one of a message's {len(names)} tool calls. Give each call a message of "
            "its own in `prepare`, or set text.chat_template"
        )


def _check_last_thoughts(template: ChatTemplate, chat: Chat, text: str) -> None:
    """Those of earlier answers may go, since the model does not see them at inference either."""
    turn, answer = len(chat.messages) - 1, chat.messages[-1]
    is_switched_off = (chat.variables or {}).get("enable_thinking") is False
    if turn not in chat.answers or is_switched_off or not template.is_for_reasoning:
        return
    fields = [name for name in THOUGHTS if isinstance(answer.get(name), str)]
    in_content = text_of(answer).rpartition(END_OF_THOUGHTS)[0].replace("<think>", "")
    if all(thoughts.strip() in text for thoughts in (in_content, *(answer[name] for name in fields))):
        return
    changed = answer | {name: "x" + answer[name] for name in fields}
    if in_content:
        longer = text_of(answer).replace(END_OF_THOUGHTS, "x" + END_OF_THOUGHTS)
        changed["content"] = template.content("assistant", longer)
    if _makes_no_difference(template, chat, turn, changed):
        raise BadRow(
            "the chat template leaves out the thoughts of its last answer. Set text.chat_template to one that prints "
            "them, such as TRL's training variant of it, or in `prepare` move them to where it looks, or remove them"
        )


def _makes_no_difference(template: ChatTemplate, chat: Chat, turn: int, changed: Message) -> bool:
    messages = [*chat.messages[:turn], changed, *chat.messages[turn + 1 :]]
    return template.render(chat._replace(messages=messages)) == template.render(chat)
