"""The text, mlm and image_text tasks."""

import json
import shutil
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

from headrace import load
from headrace.config import extras
from headrace.errors import HeadraceError
from tests.support.tables import assert_same, write
from tests.support.texts import CLS, MASK, PAD, SEP, WORDS, sentences


def stripped(batch, name="input_ids"):
    return [row[mask > 0].tolist() for row, mask in zip(batch[name], batch["attention_mask"], strict=True)]


def test_raw_text_is_what_its_tokenizer_gives_padded_to_the_longest_of_the_rank(text_settings, tokenizer):
    from transformers import AutoTokenizer

    texts = [*sentences(6)["text"], "", "unknown words"]
    pipe = load(*text_settings({"text": texts, "label": [0] * 8}), "shuffle.enabled=false", "text.max_length=9")
    for rank in range(4):
        expected = AutoTokenizer.from_pretrained(tokenizer)(
            texts[2 * rank :][:2], padding=True, truncation=True, max_length=9
        )
        for name in ("input_ids", "attention_mask"):
            assert pipe.batch(0, rank, 4)[name].tolist() == expected[name]


@pytest.mark.parametrize("kind", [pa.list_(pa.int64()), pa.list_(pa.uint16()), pa.list_(pa.int32(), 8)])
def test_stored_ids_give_the_same_batches_even_if_they_were_padded(text_settings, kind):
    ids = [[CLS, *range(5, 5 + n % 7), SEP] for n in range(16)]
    texts = [" ".join(WORDS[: n % 7]) for n in range(16)]
    expected = load(*text_settings({"text": texts}, "mlm"), "text.max_length=6").batch(1)
    stored = [row + [PAD] * (8 - len(row)) if pa.types.is_fixed_size_list(kind) else row for row in ids]
    assert_same(load(*text_settings({"text": pa.array(stored, kind)}, "mlm"), "text.max_length=6").batch(1), expected)


def test_null_text_and_foreign_ids_are_bad_rows(text_settings):
    columns = {"text": [[2, 9, 3], None, [2, 45], [-1], [None], [2, 7, 7, 7, 3], [], [8]], "label": range(8)}
    pipe = load(*text_settings(columns), "shuffle.enabled=false", "data.max_bad_rows=4")
    assert pipe.batch(0)["label"].tolist() == [0, 5, 5, 5, 5, 5, 6, 7]
    assert stripped(pipe.batch(0, 0, 4)) == [[2, 9, 3], [2, 7, 7, 7, 3]]


@pytest.mark.parametrize("size", [128, 129, 2**15, 2**15 + 1, 2**31, 2**31 + 1, None])
def test_the_last_id_of_any_vocabulary_arrives_whole_as_int64(text_settings, size):
    last = (size or 2**63) - 1
    settings = [*text_settings({"text": [[last, 1]] * 8, "label": [0] * 8}), "text.tokenizer=null"]
    ids = load(*settings, f"text.vocab_size={size or 'null'}").batch(0)["input_ids"]
    assert (ids.dtype, ids.tolist()) == (np.int64, [[last, 1]] * 8)


def test_a_large_batch_from_one_row_group_keeps_each_row_in_its_place(tmp_path):
    rows = [[n] * (1 + n % 5) for n in range(3000)]
    path = write(tmp_path / "t.parquet", {"text": pa.array(rows, pa.list_(pa.int32())), "label": [0] * 3000}, 3000)
    batch = load(f"data.path={path}", "task=text", "text.vocab_size=3000", "loader.batch_size=3000").batch(0)
    assert stripped(batch) == [rows[n] for n in batch["row_id"]]


def test_masks_are_fresh_each_epoch_the_same_at_any_world_size_and_never_on_special_tokens(text_settings):
    settings = [*text_settings(sentences(2000), "mlm"), "loader.batch_size=2000", "shuffle.enabled=false"]
    pipe, plain = load(*settings), load(*settings, "task=text").batch(0)["input_ids"]
    batch = pipe.batch(0)
    chosen = batch["labels"] != -100
    assert batch["labels"].dtype == batch["input_ids"].dtype == np.int64
    np.testing.assert_array_equal(np.where(chosen, batch["labels"], batch["input_ids"]), plain)
    assert plain[chosen].min() > MASK
    assert chosen.sum() / (plain > MASK).sum() == pytest.approx(0.15, abs=0.01)
    seen = batch["input_ids"][chosen]
    assert [(seen == MASK).mean(), (seen == plain[chosen]).mean()] == pytest.approx([0.8, 0.1], abs=0.03)
    assert seen.min() == MASK
    assert (chosen & (pipe.batch(1)["labels"] != -100)).sum() < 0.2 * chosen.sum()
    for name in ("input_ids", "labels"):
        assert [row for rank in (0, 1, 2) for row in stripped(pipe.batch(0, rank, 1000), name)] == stripped(
            batch, name
        )[:6]


def test_what_is_missing_is_named(text_settings, monkeypatch):
    settings = text_settings(sentences(8))
    with pytest.raises(HeadraceError, match=r"needs a text\.tokenizer"):
        load(*settings, "text.tokenizer=null")
    with pytest.raises(HeadraceError, match=r"Cannot load text\.tokenizer=/absent"):
        load(*settings, "text.tokenizer=/absent")
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(HeadraceError, match=r"needs transformers.*pip install '\.\[text\]'"):
        load(*settings)


TEXTS = ["w1 w2 w3 w4 w5 w6 w7 w8", "w1 [SEP] w2", "", "unheard [PAD]", "w3 [SEP]"]
OWN_SETTINGS = [
    {},
    {"pad_token": "[SEP]"},
    {"pad_token": "[UNK]"},
    {"padding_side": "left"},
    {"truncation_side": "left"},
    {"split_special_tokens": True},
    {"pad_token": "[SEP]", "padding_side": "left", "truncation_side": "left"},
]


def tokenizer_with(tokenizer, folder, settings):
    from transformers import AutoTokenizer

    config = shutil.copytree(tokenizer, folder) / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return AutoTokenizer.from_pretrained(folder)


def ids_and_mask(folder, texts, *more):
    path = write(folder / "t.parquet", {"text": texts, "label": [0] * len(texts)})
    settings = [f"text.tokenizer={folder}/own", "text.max_length=6", f"loader.batch_size={len(texts)}", *more]
    batch = load(f"data.path={path}", "task=text", "shuffle.enabled=false", *settings).batch(0)
    return {name: batch[name].tolist() for name in ("input_ids", "attention_mask")}


@pytest.mark.parametrize("settings", OWN_SETTINGS, ids=str)
def test_a_tokenizers_own_settings_give_what_transformers_gives(tokenizer, tmp_path, jobs_here, settings):
    own = tokenizer_with(tokenizer, tmp_path / "own", settings)
    encode = partial(own, padding=True, truncation=True, max_length=6, return_token_type_ids=False)
    assert ids_and_mask(tmp_path, TEXTS) == ids_and_mask(tmp_path, TEXTS, "snapshot.enabled=true") == encode(TEXTS)
    for stored in (own(TEXTS[:3]), own(TEXTS[:3], padding=True)):
        assert ids_and_mask(tmp_path, stored["input_ids"]) == encode(TEXTS[:3])


@pytest.mark.parametrize("snapshot", [False, True])
def test_pairs_are_what_the_tokenizer_gives(text_settings, tokenizer, snapshot, jobs_here):
    from transformers import AutoTokenizer

    first = sentences(8)
    typed = [
        "data.columns.text_pair=second",
        "text.max_length=14",
        "shuffle.enabled=false",
        f"snapshot.enabled={snapshot}",
    ]
    batch = load(*text_settings(first | {"second": first["text"][::-1]}), *typed).batch(0)
    options = {"max_length": 14, "truncation": True, "padding": True, "return_token_type_ids": True}
    expected = AutoTokenizer.from_pretrained(tokenizer)(first["text"], first["text"][::-1], **options)
    assert {name: batch[name].tolist() for name in expected} == dict(expected)
    assert batch["token_type_ids"].any() and batch["token_type_ids"].dtype == np.int64


@pytest.mark.parametrize("task", ["text", "mlm"])
def test_bucketing_keeps_every_row_and_removes_most_padding(text_settings, task):
    typed = [*text_settings(sentences(403), task), "loader.drop_last=false", "shuffle.window_rows=210"]
    padding = {}
    for bucket in (False, True):
        pipe = load(*typed, f"text.bucket={bucket}")
        batches = [pipe.batch(step) for step in range(pipe.steps_per_epoch)]
        assert sorted(row for batch in batches for row in batch["row_id"][batch["valid"]]) == list(range(403))
        padding[bucket] = 1 - np.concatenate([batch["attention_mask"].ravel() for batch in batches]).mean()
    widths = [batch["input_ids"].shape[1] for batch in batches[:20]]
    assert padding[True] < 0.08 < 0.3 < padding[False] and widths != sorted(widths)
    assert [*pipe.batch(9, 0, 2)["row_id"], *pipe.batch(9, 1, 2)["row_id"]] == batches[9]["row_id"].tolist()
