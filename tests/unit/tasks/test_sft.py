"""`task=sft` reads examples in each form in which they are stored."""

import json
import logging
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace
from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from headrace.pipeline.describe import describe
from headrace.text.vocabulary import save_tokenizer
from tests.support.chats import TURNS, call, chat, labelled_runs, result, tokenizer_for, tool
from tests.support.tables import ROOT, write

WEATHER, ADD = tool("weather", city="string"), tool("add", a="integer", b="number")
ASKED = [*chat("Oslo?"), call("weather", {"city": "Oslo"}), result("weather", "cold"), chat("", "Cold.")[1]]
SUMMED = [*chat("Sum?"), call("add", {"a": 1, "b": 0.5})]
SHAREGPT = [
    {"from": "human", "value": "Oslo?"},
    {"from": "function_call", "value": '{"name": "weather", "arguments": {"city": "Oslo"}}'},
    {"from": "observation", "value": "cold"},
    {"from": "gpt", "value": "Cold."},
]
ANSWERS = ['weather{"city": "Oslo"}<|close|>', "Cold.<|close|>"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    made = tokenizer_for(adds="<s> $A")
    made.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    made.name_or_path = str(folder)
    return made


@pytest.fixture
def typed(tokenizer, jobs_here):
    def overrides(columns):
        path = columns if isinstance(columns, Path) else write(Path.cwd() / "t.parquet", columns)
        sizes = ["text.max_length=2048", "loader.batch_size=1", "shuffle.enabled=false"]
        return ["task=sft", f"data.path={path}", f"text.tokenizer={tokenizer.name_or_path}", *sizes]

    return overrides


@pytest.fixture
def trained(tokenizer, typed):
    """The text of the first sequence, and that of each run of labels in it."""

    def read(columns, *overrides, **options):
        batch = headrace.load(*typed(columns), *overrides, **options).batch(0)
        ids, labels = batch["input_ids"][0], batch["labels"][0]
        assert (labels == ids)[labels != -100].all()
        return tokenizer.decode(ids).replace("<pad>", ""), labelled_runs(tokenizer, ids, labels != -100)

    return read


def as_json(value):
    return pa.array([json.dumps(value)], pa.json_())


def with_text_arguments(messages):
    calls = {1: call("weather", '{"city":"Oslo"}')}
    return [calls.get(turn, message) for turn, message in enumerate(messages)]


def in_parts(message):
    text = message["content"]
    return message | {"content": [{"type": "text", "text": own} for own in (text[:2], text[2:]) if own]}


FORMS = {
    "structs": {"messages": [ASKED], "tools": [[WEATHER]]},
    "JSON": {"messages": as_json(ASKED), "tools": as_json([WEATHER])},
    "JSON text": {"messages": [json.dumps(ASKED)], "tools": [json.dumps([WEATHER])]},
    "lists of JSON text": {"messages": [list(map(json.dumps, ASKED))], "tools": [[json.dumps(WEATHER)]]},
    "arguments as text": {"messages": [with_text_arguments(ASKED)], "tools": [[WEATHER]]},
    "parts": {"messages": [list(map(in_parts, ASKED))], "tools": [[WEATHER]]},
    "ShareGPT": {"conversations": [SHAREGPT], "tools": [json.dumps([WEATHER["function"]])], "system": [""]},
    "functions": {"messages": [ASKED], "functions": [[WEATHER["function"]]]},
    "tools as a variable": {"messages": [ASKED], "chat_template_kwargs": [{"tools": [WEATHER]}]},
    "torchtune's parts": {
        "messages": [[own | {"content": [{"type": "text", "content": own["content"]}]} for own in ASKED]],
        "tools": [[WEATHER]],
    },
    "completion": {"prompt": [ASKED[:1]], "completion": [ASKED[1:]], "tools": [[WEATHER]]},
    "completion as text": {"prompt": [json.dumps(ASKED[:1])], "completion": as_json(ASKED[1:]), "tools": [[WEATHER]]},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_stored_form_of_a_chat_is_found_and_gives_what_transformers_renders(trained, tokenizer, form):
    assert trained(FORMS[form]) == (tokenizer.apply_chat_template(ASKED, [WEATHER], tokenize=False), ANSWERS)


def test_the_nulls_and_floats_that_parquet_makes_are_undone(trained, tokenizer):
    halved, scale = [*chat("Half?"), call("scale", {"a": 0.5})], tool("scale", a="number")
    rows = [(SUMMED, [ADD]), (halved, [scale]), (chat("Hi", "Ho"), [])]
    text, _ = trained({"messages": [own for own, _ in rows], "tools": [own for _, own in rows]})
    assert text == "".join(tokenizer.apply_chat_template(*row, tokenize=False) for row in rows)
    assert '"a": 1,' in text and "null" not in text


def test_a_null_in_json_stays(trained):
    assert trained({"messages": [[*chat("?"), call("f", '{"a": null}')]]})[1] == ['f{"a": null}<|close|>']


def test_pack_keeps_each_argument_as_it_was_written(trained):
    from app.pack import main

    arguments = [{"a": 1, "b": None}, {"b": "x", "a": 0.5}, {}, '{"a": 2.0}']
    rows = [{"messages": [in_parts(chat("Go")[0]), call("f", own)], "tools": [ADD], "n": 1} for own in arguments]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    main(load_settings(["pack.source=chats.jsonl", "pack.out=packed"]))
    spelled = ['{"a": 1, "b": null}', '{"b": "x", "a": 0.5}', "{}", '{"a": 2.0}']
    assert sorted(trained(Path("packed").absolute())[1]) == sorted(f"f{own}<|close|>" for own in spelled)
    assert pq.read_table("packed").schema.field("n").type == pa.int64()


@pytest.mark.parametrize("weight", [{"weight": 0}, {"loss_mask": 0}, {"loss": False}, {"masked": True}])
@pytest.mark.parametrize("is_marked", [False, True])
def test_only_answers_with_a_weight_in_the_completion_have_labels(trained, weight, is_marked):
    turns = chat("1?", "a", "2?", "b", "3?", "c", "4?", "d")
    turns[5] |= weight
    marked = (
        "{% for m in messages %}<|open|>{{ m.role }}\n{% if m.role == 'user' %}{{ m.content }}{% else %}"
        "{% generation %}{{ m.content }}{% endgeneration %}{% endif %}<|close|>{% endfor %}"
        "{{ '<|open|>assistant\n' if add_generation_prompt }}"
    )
    text = {"chat_template": marked if is_marked else None}
    assert trained({"prompt": [turns[:3]], "completion": [turns[3:]]}, text=text)[1] == ["b<|close|>", "d<|close|>"]


def test_sharegpts_system_column_opens_the_chat(trained):
    text, _ = trained({"conversations": [SHAREGPT], "system": ["Be brief."]})
    assert text.startswith("<|open|>system\nBe brief.<|close|><|open|>user\n")


@pytest.mark.parametrize("prompt", ["Say: ", "<s>Say: "])
def test_a_prompt_and_its_completion_are_one_text_with_one_bos(trained, prompt):
    assert trained({"prompt": [prompt], "completion": ["yes"]}) == ("<s>Say: yes</s>", ["yes</s>"])


@pytest.mark.parametrize("name", ["labels", "completion_mask", "assistant_masks"])
def test_ready_ids_are_taken_without_their_padding(trained, tokenizer, name):
    ids = [*tokenizer.encode("Qab", add_special_tokens=False), tokenizer.eos_token_id]
    flags = [-100, *ids[1:3], -100] if name == "labels" else [0, 1, 1, 0]
    assert trained({"input_ids": [ids], name: [flags], "attention_mask": [[1, 1, 1, 0]]}) == ("Qab", ["ab"])


def test_the_manuals_line_for_alpaca(trained):
    (line,) = [own for own in (ROOT / "docs/chats.md").read_text().splitlines() if own.startswith("alpaca = ")]
    columns = {"instruction": ["Add.", "Greet."], "input": ["1 2", ""], "output": ["3", "Hi"]}
    text, answers = trained(columns, prepare=eval(line.removeprefix("alpaca = ")))
    assert "user\nAdd.\n\n1 2<|close|>" in text and "user\nGreet.<|close|>" in text
    assert answers == ["3<|close|>", "Hi<|close|>"]


IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}
MISTAKES = {
    "unknown role 'narrator'": {"messages": [[{"role": "narrator", "content": "x"}, *chat("a", "b")]]},
    "unknown role 'bing'": {"conversations": [[*SHAREGPT, {"from": "bing", "value": "x"}]]},
    "part of type image_url": {"messages": as_json([IMAGE, chat("", "b")[1]])},
    "weight=0.5": {"messages": [[*chat("a"), chat("", "b")[1] | {"weight": 0.5}]]},
    "weights for parts": {"messages": [[*chat("a"), chat("", "b")[1] | {"train_detail": [{"train": False}]}]]},
    "whole or not at all": {"messages": as_json(chat("a", [{"type": "text", "text": "b", "train": False}]))},
    "has no content": {"messages": [[*chat("a"), {"role": "assistant", "content": None, "refusal": "No."}]]},
    "cannot be read as JSON": {"messages": [[*chat("a"), call("f", "{'a': 1}")]]},
    "half of a surrogate pair": {"messages": [json.dumps(chat("a", "\ud83d"))]},
    "Store labels unshifted": {"input_ids": [[5, 6, 7]], "labels": [[6, 7, -100]]},
    "several forms": {"messages": [ASKED], "conversations": [SHAREGPT]},
    "no column messages or conversations": {"question": ["a"]},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_what_cannot_be_learned_as_it_was_meant_stops(trained, message):
    with pytest.raises(HeadraceError, match=message):
        trained(MISTAKES[message])


def test_a_template_may_not_drop_calls_in_silence(trained, caplog):
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    with pytest.raises(HeadraceError, match="leaves out its call of the tool weather"):
        trained(FORMS["structs"], text={"chat_template": plain})
    assert any("prints no tools" in own.message for own in caplog.records if own.levelno == logging.WARNING)


def test_a_template_counts_by_its_text_and_a_found_column_as_a_named_one(typed):
    Path("own.jinja").write_text(other := "Hello " + TURNS)
    base = typed(FORMS["structs"])
    state = headrace.load(*base, "text.chat_template=own.jinja").loader(workers=1).state_dict()
    pipe = headrace.load(*base, "data.columns.messages=messages", text={"chat_template": other})
    assert pipe.restored(state).split.samples.facts()["chat_template"] == other
    with pytest.raises(HeadraceError, match="the chat template was"):
        headrace.load(*base).restored(state)
    with pytest.raises(HeadraceError, match=r"Cannot read text.chat_template=.*absent.jinja"):
        headrace.load(*base, "text.chat_template=absent.jinja")


def test_a_saved_tokenizer_has_the_template_of_its_training(tokenizer, tmp_path):
    save_tokenizer(tokenizer.name_or_path, tmp_path, chat_template="{{ 1 }}")
    assert type(tokenizer).from_pretrained(tmp_path).chat_template == "{{ 1 }}"


def test_sources_may_each_have_their_own_form(trained, typed):
    paths = {name: write(Path.cwd() / f"{name}.parquet", FORMS[name]) for name in ("structs", "ShareGPT")}
    sources = [f"data.sources.{name}={{path: {path}, weight: 1}}" for name, path in paths.items()]
    base = [own for own in typed({"x": [1]}) if not own.startswith(("data.path", "shuffle"))]
    pipe = headrace.load(*base, *sources)
    first, second = (pipe.batch(step) for step in range(2))
    assert {first["source"][0], second["source"][0]} == {0, 1} and (first["labels"] == second["labels"]).all()


def test_describe_marks_the_tokens_that_have_labels(typed):
    report = "\n".join(describe(load_settings(typed({"messages": [chat("Hi"), chat("Hi", "Ho")]}))))
    assert "1 of the first 2 rows are bad, the first since it has no message whose role is assistant." in report
    assert "⟦3 have labels⟧\n  <|open|>user\n  Hi<|close|><|open|>assistant\n  ⟦Ho<|close|>⟧" in report
    report = "\n".join(describe(load_settings([*typed({"text": ["Hello"] * 200}), "task=clm"])))
    assert "ello</s>⟧" in report
