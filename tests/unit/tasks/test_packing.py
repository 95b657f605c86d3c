"""`task=clm` and `task=sft`: which token lands where, and which have a label."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import headrace
from headrace.errors import HeadraceError
from headrace.pipeline.row_check import find_bad_rows
from headrace.tasks.clm import CausalLanguage
from tests.support.tables import assert_same, epoch, joined, write
from tests.support.texts import CLS, EOS, PAD, SEP, WORDS, documents, runs_of, save_tokenizer, sentences

SMALL = ["text.max_length=16", "loader.batch_size=4", "loader.drop_last=false", "shuffle.window_rows=20"]


@pytest.fixture(autouse=True)
def counted_here(jobs_here):
    return jobs_here


def packed(columns, *overrides, task="clm", path=None):
    path = path or write(Path.cwd() / "t.parquet", columns, 7)
    return headrace.load(f"data.path={path}", f"task={task}", *SMALL, *overrides)


def of_ids(documents, *overrides, **options):
    return packed({"text": documents}, f"text.eos_id={EOS}", "text.pad_id=0", *overrides, **options)


@pytest.mark.parametrize("kind", [pa.int64(), pa.uint16(), pa.uint64()])  # the kernel leaves the last to NumPy
def test_every_token_comes_once_an_epoch_and_no_label_crosses_a_boundary(kind):
    stored = documents(90)
    pipe = of_ids(pa.array(stored, pa.list_(kind)), "shuffle.sequences=false")
    tokens, orders = sum(map(len, stored)) + len(stored), []
    for number in range(3):
        batch = epoch(pipe, number)
        ids, labels, positions = (batch[name].ravel() for name in ("input_ids", "labels", "position_ids"))
        assert (ids.dtype, len(ids) - tokens) == (np.int64, -tokens % 16) and not ids[tokens:].any()
        found = [run[:-1].tolist() for run in np.split(ids[:tokens], np.flatnonzero(ids == EOS)[:-1] + 1)]
        assert sorted(found) == stored
        starts = (np.arange(len(ids)) % 16 == 0) | (np.roll(ids, 1) == EOS)
        assert ((positions == 0) == starts).all() and (np.diff(positions)[~starts[1:]] == 1).all()
        assert (labels == np.where(starts | (ids == 0), -100, ids)).all()
        orders.append(found)
    assert orders[0] != orders[1] != orders[2]


def test_the_sequences_are_the_same_at_any_world_size_and_from_text_ids_or_a_snapshot(tokenizer):
    texts = sentences(70)["text"]
    pipe = packed({"text": texts}, f"text.tokenizer={tokenizer}")
    as_ids = [[CLS, *(5 + WORDS.index(word) for word in text.split()), SEP] for text in texts]
    stored = packed(None, f"text.tokenizer={tokenizer}", path=write(Path.cwd() / "ids/t.parquet", {"text": as_ids}, 7))
    for step in range(2 * pipe.steps_per_epoch):
        assert_same(joined(pipe.batch(step, rank, 4) for rank in range(4)), pipe.batch(step))
        assert_same(stored.batch(step), pipe.batch(step))
    snapshot = packed({"text": texts}, f"text.tokenizer={tokenizer}", "snapshot.enabled=true")
    assert sorted(epoch(snapshot)["input_ids"].ravel()) == sorted(epoch(pipe)["input_ids"].ravel())


def test_a_document_that_spans_many_steps_and_windows(tokenizer):
    long = " ".join(WORDS * 600)
    pipe = packed(
        {"text": ["w1", long, "w2"]}, f"text.tokenizer={tokenizer}", "text.max_length=512", "shuffle.enabled=false"
    )
    ids = epoch(pipe)["input_ids"].ravel().tolist()
    assert ids[: 24_000 + 8] == [CLS, 6, SEP, CLS, *list(range(5, 45)) * 600, SEP, CLS, 7, SEP]


def test_lengths_are_counted_once_and_again_for_another_tokenizer(tokenizer, tmp_path, counted_here):
    path = write(tmp_path / "t.parquet", sentences(70), 7)
    for expected, typed in [(10, []), (10, ["seed=1"]), (20, ["text.eos_id=9"]), (30, ["cache.disk_bytes=0"])]:
        pipe = packed(None, f"text.tokenizer={tokenizer}", *typed, path=path)
        assert (len(counted_here), pipe.batch(1)["valid"].all()) == (expected, True)


MOST_TOKENS = 3


class Shortened(CausalLanguage):
    def lengths(self, rows):
        return np.minimum(super().lengths(rows), MOST_TOKENS)


def test_lengths_are_counted_again_if_a_constant_of_the_users_task_changes(tmp_path, monkeypatch):
    path = write(tmp_path / "t.parquet", {"text": [[5] * 9] * 32}, 8)
    typed = [f"task.samples._target_={__name__}.Shortened", f"text.eos_id={EOS}", "text.pad_id=0"]
    assert packed(None, *typed, path=path).num_samples == 6
    monkeypatch.setitem(globals(), "MOST_TOKENS", 4)
    assert packed(None, *typed, path=path).num_samples == 8


@pytest.mark.parametrize("bad", [None, [5, None, 6], [5, 7000, 6], [5, -1, 6]])
def test_a_bad_row_becomes_padding_and_moves_no_other(bad):
    typed = ["text.vocab_size=5000", "shuffle.enabled=false"]
    with pytest.raises(HeadraceError, match=r"Bad row 1 of .*t\.parquet: (it has no text|a token id)"):
        of_ids([[2, 3], bad, [4]], *typed).batch(0)
    pipe = of_ids([[2, 3], bad, [4]], *typed, "data.max_bad_rows=1")
    assert runs_of(pipe.batch(0))[:3] == [[2, 3, EOS], [0] * (4 if bad else 1), [4, EOS]]
    assert set(runs_of(pipe.batch(0), "labels")[1]) == {-100}
    assert [row.row for row in find_bad_rows(pipe)] == [1]


def test_a_text_that_has_the_special_tokens_does_not_get_them_again(tokenizer):
    pipe = packed({"text": ["[CLS] w0 [SEP]", "w1 w1", ""]}, f"text.tokenizer={tokenizer}", "shuffle.enabled=false")
    assert runs_of(pipe.batch(0))[:3] == [[CLS, 5, SEP], [CLS, 6, 6, SEP], [CLS, SEP]]


def test_an_end_token_is_added_only_where_it_is_missing():
    assert runs_of(of_ids([[2, EOS], [], [3]], "shuffle.enabled=false").batch(0))[:3] == [[2, EOS], [EOS], [3, EOS]]
    assert runs_of(packed({"text": [[2, 3], [], [4]]}, "shuffle.enabled=false").batch(0))[:2] == [[2, 3], [4]]


@pytest.mark.parametrize("typed", ["data.keep=[text]", "text.bucket=true"])
def test_what_needs_a_row_for_each_sample_is_refused(typed):
    with pytest.raises(HeadraceError, match=f"packs rows together, so {typed.partition('=')[0]} cannot act"):
        packed({"text": [[2]], "w": [1]}, typed)


def test_examples_stay_whole_and_only_responses_have_labels(caplog):
    prompts, responses = documents(400, 6), documents(400, 6, first=5000, seed=1)
    columns = {"prompt": [*prompts, [7] * 30], "response": [*responses, [8] * 30]}
    pipe = packed(
        columns, f"text.eos_id={EOS}", "text.pad_id=0", "text.max_length=32", "shuffle.window_rows=200", task="sft"
    )
    assert "1 of 401 training examples of data.path are longer than text.max_length=32" in caplog.text
    expected = [([*p, *r, EOS], [-100] * len(p) + [*r, EOS]) for p, r in zip(prompts, responses, strict=True)]
    sequences = []
    for number in range(3):
        batch = epoch(pipe, number)
        assert (
            sorted(run for run in zip(runs_of(batch), runs_of(batch, "labels"), strict=True) if run[0][0]) == expected
        )
        assert (batch["input_ids"] == 0).mean() < 0.05 and (batch["labels"][batch["input_ids"] == 0] == -100).all()
        sequences.append({row.tobytes() for row in batch["input_ids"]})
    assert len(sequences[0] & sequences[1]) < 5
    assert_same(joined(pipe.batch(30, rank, 2) for rank in range(2)), pipe.batch(30))


TURN = "{{ 'w0' if m.role == 'user' else 'w1' }} "
PLAIN = (
    "{% for m in messages %}"
    + TURN
    + "{{ m.content }} {{ sep_token }} {% endfor %}{{ 'w1 ' if add_generation_prompt }}"
)
MARKED = (
    "{% for m in messages %}" + TURN + "{% if m.role == 'user' %}{{ m.content }} [SEP] {% else %}"
    "{% generation %}{{ m.content }} [SEP] {% endgeneration %}{% endif %}{% endfor %}"
)


@pytest.mark.parametrize("template", [PLAIN, MARKED])
def test_a_chat_goes_through_the_template_and_each_assistants_turn_has_labels(tmp_path, template):
    from transformers import AutoTokenizer

    folder = save_tokenizer(tmp_path / "chat", chat_template=template)
    turns = [("user", "w5 w6"), ("assistant", "w7"), ("user", "w8"), ("assistant", "w9 w10")]
    messages = [{"role": role, "content": content} for role, content in turns]
    typed = [f"text.tokenizer={folder}", "data.columns.messages=chat", "data.max_bad_rows=1"]
    pipe = packed({"chat": [messages, messages[:1]]}, *typed, task="sft")
    batch = pipe.batch(0)
    assert runs_of(batch)[0] == AutoTokenizer.from_pretrained(folder).apply_chat_template(messages)["input_ids"]
    assert runs_of(batch, "labels")[0] == [*[-100] * 5, 12, SEP, *[-100] * 4, 14, 15, SEP]
    assert [row.reason for row in pipe.bad_row_log.bad_rows.values()] == ["it has no message whose role is assistant"]


def test_a_chat_does_not_lose_its_images_in_silence(tmp_path):
    template = PLAIN.replace("m.content", "m.content[0].text or 'w2'")
    typed = [f"text.tokenizer={save_tokenizer(tmp_path / 'chat', chat_template=template)}", "data.columns.messages=m"]
    text, image = {"type": "text", "text": "w5"}, {"type": "image"}
    chats = [[{"role": "user", "content": [own]}, {"role": "assistant", "content": [text]}] for own in (text, image)]
    with pytest.raises(HeadraceError, match=r"Bad row 1 .* part of type image"):
        packed({"m": chats}, *typed, task="sft").batch(0)


def test_prompts_and_responses_as_text_and_the_mistakes_in_naming_them(tokenizer):
    columns, typed = {"q": ["w0 w1 "], "response": ["w2"], "n": [1]}, f"text.tokenizer={tokenizer}"
    batch = packed(columns, typed, "data.columns.prompt=q", task="sft").batch(0)
    assert runs_of(batch) == [[CLS, 5, 6, 7, SEP], [PAD] * 11]
    assert runs_of(batch, "labels")[0] == [-100] * 3 + [7, SEP]
    mistakes = {"prompt=n": "holds int64, not text", "messages=n": "not lists of messages", "prompt=x": "no column x"}
    for mistake, message in mistakes.items():
        with pytest.raises(HeadraceError, match=message):
            packed(columns, typed, f"data.columns.{mistake}", task="sft")
    with pytest.raises(HeadraceError, match="needs a chat template"):
        packed({"m": [[{"role": "user", "content": "w0"}]]}, typed, "data.columns.messages=m", task="sft")


def test_a_table_of_only_bad_or_empty_rows_says_so(tmp_path, tokenizer):
    path = write(tmp_path / "t.parquet", {"prompt": ["w1"] * 50, "response": pa.nulls(50, pa.string())})
    with pytest.raises(HeadraceError, match="The first is a bad row: it has no response"):
        headrace.load(f"data.path={path}", "task=sft", f"text.tokenizer={tokenizer}")
    path = write(tmp_path / "u.parquet", {"text": pa.array([[]] * 50, pa.list_(pa.int32()))})
    with pytest.raises(HeadraceError, match="Are its texts empty"):
        headrace.load(f"data.path={path}", "task=clm", "text.eos_id=3")
    path = write(tmp_path / "v.parquet", {"text": [[5]] * 50})
    with pytest.raises(HeadraceError, match="1 sequences, which its 50 rows fill"):
        headrace.load(f"data.path={path}", "task=clm")


def books(*overrides, lengths=(700,) * 12, group_rows=2):
    """Each token is its own number, and the tokens of book n begin at 1,000 n."""
    path = write(
        Path("books.parquet"), {"text": [1000 * n + np.arange(size) for n, size in enumerate(lengths)]}, group_rows
    )
    return headrace.load("task=clm", f"data.path={path}", "text.max_length=16", "loader.batch_size=8", *overrides)


@pytest.mark.parametrize("window_rows", [2, 6, 12])
def test_books_share_their_batches_and_every_token_comes_once(window_rows):
    pipe = books(f"shuffle.window_rows={window_rows}", "loader.drop_last=false")
    tokens = epoch(pipe, 1)["input_ids"]
    assert sorted(tokens.ravel()) == [1000 * n + offset for n in range(12) for offset in range(700)]
    per_batch = [len(np.unique(tokens[first : first + 8] // 1000)) for first in range(0, len(tokens), 8)]
    assert np.mean(per_batch) > 0.9 * window_rows * (1 - (1 - 1 / window_rows) ** 8)
    assert_same(joined(pipe.batch(70, rank, 4) for rank in range(4)), pipe.batch(70))


def test_a_batch_has_as_many_documents_as_after_a_shuffle_of_all_sequences():
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(3, 1.5, 3000).astype(int) + 1
    typed = ["loader.batch_size=32", "shuffle.window_rows=1000"]
    ids = epoch(packed({"text": [[n] * size for n, size in enumerate(lengths)]}, *typed, "loader.drop_last=true"))[
        "input_ids"
    ]
    own, best = (
        [len(np.unique(batch)) for batch in order.reshape(-1, 32 * 16)] for order in (ids, rng.permutation(ids))
    )
    assert np.mean(own) > 0.9 * np.mean(best)


def test_a_state_from_before_sequences_were_shuffled_keeps_its_order():
    in_order = books("shuffle.sequences=false")
    state = in_order.pins() | {"step": 0}
    del state["recipe"]["shuffle.sequences"]
    pipe = headrace.load("task=clm", "data.path=books.parquet", "text.max_length=16", "loader.batch_size=8")
    assert len(np.unique(in_order.batch(1)["input_ids"] // 1000)) == 1
    assert_same(pipe.restored(state).batch(1), in_order.batch(1))


def test_stored_padding_is_not_learned_as_text():
    path = write(Path("padded.parquet"), {"text": [[5, 6, 7, 0, 0], [5, 6, 7, 8, 9]] * 20})
    with pytest.raises(HeadraceError, match="padded with 0"):
        headrace.load("task=clm", f"data.path={path}", "text.pad_id=0", "text.max_length=4", "loader.batch_size=2")
