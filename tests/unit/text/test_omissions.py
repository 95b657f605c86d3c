"""What a stock template would leave out of a chat is put where it belongs, or the chat is a bad row."""

from functools import cache

import pytest

from headrace.text.chat import ChatEncoder
from headrace.text.chat_template import ChatTemplate
from headrace.text.messages import read_chat
from headrace.text.vocabulary import Vocabulary
from tests.support.chats import TRL_TEMPLATES, call, chat, labelled_runs, result, tokenizer_for

SYSTEM, GREETING = {"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "Hello."}
QUESTION, ANSWER = chat("Why?", "Because.")
CALL = call("weather", {"city": "Oslo"})


@cache
def stock(name):
    tokenizer = tokenizer_for((TRL_TEMPLATES / f"{name}.jinja").read_text())
    return tokenizer, ChatEncoder(Vocabulary().with_tokenizer(tokenizer))


def example(name, messages, **options):
    _, encoder = stock(name)
    return encoder.encode([read_chat(messages, known=encoder.known_words, **options)])[0]


def trained(name, messages, **options):
    ids, has_label, flaw = example(name, messages, **options)
    assert flaw is None
    return stock(name)[0].decode(ids), labelled_runs(stock(name)[0], ids, has_label)


def rendered(name, messages, **options):
    return stock(name)[0].apply_chat_template(messages, tokenize=False, **options)


@pytest.mark.parametrize("name", ["mistral_7b_v0_3", "mistral_nemo", "mistral_nemo_training"])
def test_the_system_message_is_where_the_model_sees_it_at_inference(name):
    messages = [SYSTEM, *chat("1?", "a", "2?", "b", "3?", "c")]
    messages[4] |= {"weight": 0}
    text, runs = trained(name, messages)
    assert SYSTEM["content"] not in rendered(name, messages)
    assert text == rendered(name, messages[:-1], add_generation_prompt=True) + runs[-1]
    assert [own.strip() for own in runs] == ["a</s>", "c</s>"]


@pytest.mark.parametrize(("name", "role"), [("qwen3", "system"), ("gemma3", "system"), ("smollm2", "developer")])
def test_a_developers_message_is_a_system_message_unless_the_template_prints_it(name, role):
    text, _ = trained(name, [SYSTEM | {"role": "developer"}, QUESTION, ANSWER])
    assert text == rendered(name, [SYSTEM | {"role": role}, QUESTION, ANSWER])


@pytest.mark.parametrize("stored", ["reasoning_content", "thinking", "reasoning"])
@pytest.mark.parametrize(("name", "field"), [("qwen3", "reasoning_content"), ("gptoss", "thinking")])
def test_thoughts_are_learned_under_any_of_their_names(name, field, stored):
    text, (run,) = trained(name, [QUESTION, ANSWER | {stored: "Hmm."}])
    assert "Hmm." in run and rendered(name, [QUESTION, ANSWER | {field: "Hmm."}]).endswith(text[text.index("Why?") :])


THINKING = chat("Why?", "<think>\nHmm.\n</think>\n\nBecause.")
LEFT_OUT = [
    ("deepseek_r1_distill", THINKING, "the thoughts of its last answer"),
    ("olmo3_think", [QUESTION, ANSWER | {"reasoning_content": "Hmm."}], "the thoughts of its last answer"),
    ("gptoss", [QUESTION, ANSWER, SYSTEM, QUESTION, ANSWER], "system message at position 2"),
    ("gptoss", [QUESTION, CALL | {"tool_calls": CALL["tool_calls"] * 2}], "only one of a message's 2 tool calls"),
    ("smollm2", [QUESTION, CALL, result("weather", "-3"), *chat("", "Cold weather.")[1:]], "call of the tool weather"),
]


@pytest.mark.parametrize(("name", "messages", "flaw"), LEFT_OUT)
def test_what_the_template_leaves_out_makes_a_bad_row(name, messages, flaw):
    assert flaw in example(name, messages).flaw


def test_thoughts_are_kept_by_trls_variant_and_may_go_where_nobody_expects_them():
    assert "Hmm." in trained("deepseek_r1_distill_training", THINKING)[1][0]
    assert "Hmm." not in trained("deepseek_r1_distill", THINKING, variables={"enable_thinking": False})[0]
    assert trained("smollm2", [QUESTION, ANSWER | {"reasoning_content": "Hmm."}])[1] == ["Because.<|im_end|>\n"]


def test_a_system_message_that_the_template_only_edits_is_not_left_out():
    assert "Be brief." in trained("smollm3", [SYSTEM | {"content": "Be /no_thinkbrief."}, QUESTION, ANSWER])[0]


GREETINGS = {
    "qwen3_thinking_2507": "Hello.<|im_end|>\n",
    "qwen3_6": "Hello.<|im_end|>\n",
    "glm5_1": "</think>Hello.<|user|>",
    "gptoss": "<|channel|>final<|message|>Hello.<|end|>",
}


@pytest.mark.parametrize("opening", [[], [SYSTEM]])
@pytest.mark.parametrize("name", GREETINGS)
def test_a_greeting_before_the_first_question_has_labels(name, opening):
    _, (greeting, answer) = trained(name, [*opening, GREETING, QUESTION, ANSWER])
    assert greeting == GREETINGS[name] and "Because." in answer


@pytest.mark.parametrize(("name", "drops"), [("phi4_mini", True), ("smollm2", True), ("qwen3", False)])
def test_a_template_that_names_tools_may_yet_print_none(name, drops):
    assert ChatTemplate(stock(name)[0].chat_template, {"eos_token": "</s>"}).drops_tools == drops
