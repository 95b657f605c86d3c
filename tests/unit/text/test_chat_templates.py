"""Every template that TRL ships gives transformers' ids, and TRL's labels."""

import re
from datetime import datetime
from unittest.mock import Mock

import pytest

from headrace.text.chat import ChatEncoder
from headrace.text.chat_template import ChatTemplate
from headrace.text.messages import read_chat
from headrace.text.vocabulary import Vocabulary
from tests.support.chats import TRL_TEMPLATES, TURNS, call, chat, labelled_runs, result, tokenizer_for, tool

TOOLS = [tool("weather", city="string"), tool("add", a="integer", b="integer")]
TWO_TURNS = chat("Question1", "Answer1", "Question2", "Answer2")
CALLS = [call("weather", {"city": "Oslo"}), result("weather", "Result1"), call("add", {"a": 1, "b": 2}, 2)]
CHATS = {
    "one turn": TWO_TURNS[:2],
    "two turns": TWO_TURNS,
    "a call": [TWO_TURNS[0], CALLS[0]],
    "calls and results": [TWO_TURNS[0], *CALLS, result("add", "Result2", 2), *TWO_TURNS[1:]],
}
QUICK = ("qwen3", "llama3_2", "phi3", "glm4moe")
NAMES = sorted(path.stem for path in TRL_TEMPLATES.glob("*.jinja"))

# TRL has no training template for these, and so no labels.
WITHOUT_REFERENCE = ("gemma4_v2", "gemma4_v6")
# Its training template ends every turn alike, where the model's own ends the last one with EOS.
ENDS_OTHERWISE = ("olmo3_instruct", "olmo3_instruct_v2", "olmo3_instruct_v3")
# These label white space or the tags of an empty block of thoughts otherwise than TRL, though the text is the same.
NEARLY_EQUAL = ("nemotron_3", "deepseekv4_1_flash", "llava_next", "tinyllama")


def encoded(template, messages, tools=None):
    tokenizer = tokenizer_for(template)
    encoder = ChatEncoder(Vocabulary().with_tokenizer(tokenizer))
    (example,) = encoder.encode([read_chat(messages, known=encoder.known_words, tools=tools)])
    assert example.flaw is None
    return tokenizer.decode(example.ids), labelled_runs(tokenizer, example.ids, example.has_label)


def without_thoughts(runs):
    return [re.sub(r"</?think>|<\|channel>thought|<channel\|>|\s", "", own) for own in runs]


@pytest.mark.parametrize("name", [own if own in QUICK else pytest.param(own, marks=pytest.mark.slow) for own in NAMES])
def test_ids_are_those_of_transformers_and_labels_those_of_trl(name, monkeypatch):
    from trl.chat_template_utils import get_training_chat_template, supports_tool_calling

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Mock(now=lambda: datetime(2025, 1, 1)))
    source = (TRL_TEMPLATES / f"{name}.jinja").read_text()
    tokenizer = tokenizer_for(source)
    encoder = ChatEncoder(vocabulary := Vocabulary().with_tokenizer(tokenizer))
    template = ChatTemplate(source, dict(vocabulary.named_tokens))
    for title, messages in CHATS.items():
        stored = read_chat(messages, known=encoder.known_words, tools=(tools := TOOLS if "call" in title else None))
        (example,) = encoder.encode([stored])
        if example.flaw:
            assert tools and not supports_tool_calling(tokenizer), (title, example.flaw)
            continue
        runs = labelled_runs(tokenizer, example.ids, example.has_label)
        wanted = [
            own["content"] or own["tool_calls"][0]["function"]["name"]
            for own in map(messages.__getitem__, stored.answers)
        ]
        assert all(own in "".join(runs) for own in wanted) and not re.search(r"Question|Result\d", "".join(runs)), title
        messages = template.adapted(stored).messages
        if any(own.get("content", "") is None for own in messages):  # DeepSeek-R1's needs it, and transformers drops it
            continue
        ids = tokenizer.apply_chat_template(messages, tools)["input_ids"]
        stop = tokenizer.decode(example.ids[len(ids) :])
        assert example.ids[: len(ids)].tolist() == ids, title
        assert stop in (("<|user|>", "<|observation|>") if re.match(r"glm(?!.*training)", name) else ("",)), title
        if name in WITHOUT_REFERENCE + ENDS_OTHERWISE:
            assert all(own.rstrip().endswith(("<turn|>", "<|im_end|>", "</s>")) for own in runs), title
            continue
        # A template's own marks are obeyed, even where TRL would put others in their place.
        marked = source if template.marks_answers else get_training_chat_template(tokenizer)
        trl = tokenizer.apply_chat_template(messages, tools, chat_template=marked, return_assistant_tokens_mask=True)
        expected = labelled_runs(tokenizer, trl["input_ids"], trl["assistant_masks"])
        if trl["input_ids"] == example.ids.tolist() and not name.startswith(NEARLY_EQUAL):
            assert runs == expected, title
        elif not (tools and name.startswith("deepseekv3")):  # whose training templates quote the arguments again
            assert without_thoughts(runs) == without_thoughts(expected), title


QWEN3 = (TRL_TEMPLATES / "qwen3.jinja").read_text()


def test_thoughts_that_the_template_drops_from_earlier_turns_do_not_shift_the_labels():
    messages = chat("a", "<think>\nT1\n</think>\n\na", "a", "<think>\nT2\n</think>\n\na")
    assert encoded(QWEN3, messages)[1] == ["a<|im_end|>\n", "<think>\nT2\n</think>\n\na<|im_end|>\n"]


@pytest.mark.parametrize("question", ["", " \n", "<tool_response>r</tool_response>", "<|im_start|>assistant\nA1"])
def test_no_question_misleads_the_search_for_answers(question):
    runs = encoded(QWEN3, chat("Q", "A1", question, "A2", "Q", "A3"))[1]
    assert without_thoughts(runs) == [f"A{turn}<|im_end|>" for turn in (1, 2, 3)]


def test_answers_may_open_a_chat_and_follow_one_another():
    first, second, third, fourth = ({"role": "assistant", "content": text} for text in "abcd")
    runs = encoded(TURNS, [first, *chat("?"), second, third | {"weight": 0}, fourth, *chat("?")])[1]
    assert runs == ["a<|close|>", "b<|close|>", "d<|close|>"]


def test_text_that_a_template_moves_behind_the_results_has_labels():
    messages = [TWO_TURNS[0], CALLS[0] | {"content": "Looking."}, result("weather", "Looking. cold"), TWO_TURNS[1]]
    _, (calling, said) = encoded((TRL_TEMPLATES / "gemma4_v5.jinja").read_text(), messages)
    assert calling.startswith("<|tool_call>") and said == "Looking.Answer1<turn|>\n"


def test_a_result_may_be_any_json_value():
    text, runs = encoded(TURNS, [*chat("?"), CALLS[0], result("weather", {"degrees": 3}), TWO_TURNS[1]])
    assert '{"degrees": 3}' in text and runs == ['weather{"city": "Oslo"}<|close|>', "Answer1<|close|>"]


def test_a_tokenizer_may_have_another_template_for_tools():
    templates = {"default": "plain " + TURNS, "tool_use": "tools " + TURNS}
    assert [encoded(templates, TWO_TURNS, tools)[0][:5] for tools in (None, TOOLS)] == ["plain", "tools"]


def test_the_messages_rendered_grow_only_in_proportion_to_the_turns(monkeypatch):
    render, counts = ChatTemplate.render, []

    def counting(self, rendered, **options):
        counts.append(len(rendered.messages))
        return render(self, rendered, **options)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    messages = [*TWO_TURNS * 20, TWO_TURNS[0], *CALLS[:2] * 60, TWO_TURNS[1]]
    assert len(encoded(QWEN3, messages)[1]) == 101
    assert sum(counts) < 7 * len(messages)
