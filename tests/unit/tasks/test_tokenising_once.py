"""Packed rows are tokenised once, and a ticket takes only the tokens that it uses."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import transformers

import headrace
from headrace.batching.builder import BatchBuilder
from headrace.errors import BadRow, HeadraceError
from headrace.fields.documents import Documents
from headrace.fields.examples import Examples
from headrace.lake.source import Source
from headrace.order.tickets import Ticket
from tests.support.tables import assert_same, epoch, write
from tests.support.texts import EOS, documents, sentences

SMALL = ["text.max_length=32", "loader.batch_size=4", "loader.drop_last=false", "shuffle.window_rows=20"]


@pytest.fixture
def tokenised(monkeypatch, jobs_here):
    """The number of rows in each call of a field's `tokenise`."""
    calls = []
    for field in (Documents, Examples):
        monkeypatch.setattr(
            field, "tokenise", lambda self, rows, own=field.tokenise: calls.append(len(rows)) or own(self, rows)
        )
    return calls


@pytest.fixture
def texts(tmp_path, tokenizer):
    text = sentences(70)["text"]
    path = write(tmp_path / "t.parquet", {"text": text, "prompt": text, "response": text[::-1]}, 7)
    return [f"data.path={path}", f"text.tokenizer={tokenizer}", *SMALL]


@pytest.mark.parametrize("task", ["clm", "sft"])
def test_every_epoch_and_later_run_uses_the_ids_that_counting_made(task, texts, tokenised):
    pipe = headrace.load(f"task={task}", *texts)
    first = [epoch(pipe, number) for number in range(2)]
    assert sum(len(batch["row_id"]) for batch in pipe.loader()) == pipe.num_samples
    epoch(headrace.load(f"task={task}", *texts, "seed=1", "text.max_length=40"))
    assert sum(tokenised) == 70
    uncached = headrace.load(f"task={task}", *texts, "cache.disk_bytes=0")
    for number, batch in enumerate(first):
        assert_same(epoch(uncached, number), batch)
    assert sum(tokenised) == 3 * 70  # to count them, and for the row store


def test_the_ids_keep_to_the_caches_limit_and_a_damaged_entry_is_made_again(texts, tokenised):
    expected = epoch(headrace.load("task=clm", *texts, "cache.dir=roomy"))
    pipe = headrace.load("task=clm", *texts, "cache.dir=tight", "cache.disk_bytes=4000")
    entries = pipe.storage.cache.entries()
    assert 0 < len(entries) < 10 and sum(stat.st_size for _, stat in entries) <= 4000
    entries[0][0].write_bytes(entries[0][0].read_bytes().replace(b"\x03\x00", b"\x09\x00"))
    assert_same(epoch(pipe), expected)


def test_a_rewritten_file_is_tokenised_again(texts, tokenised):
    before = epoch(headrace.load("task=clm", *texts))
    write(Path(texts[0].partition("=")[2]), {"text": ["w39"] * 70}, 7)
    assert 44 not in before["input_ids"] and (epoch(headrace.load("task=clm", *texts))["input_ids"] == 44).sum() == 70


def without_listed(row):
    assert os.getpid() != int(os.environ["TEST_PARENT"])
    if row["text"] == "w38":
        raise BadRow("it is spam")
    return {"text": " ".join(word for word in row["text"].split() if word != Path("listed.txt").read_text())}


@pytest.mark.parametrize("disk_bytes", ["0", "1GB"])
def test_prepared_rows_follow_a_file_that_the_function_reads(tmp_path, tokenizer, monkeypatch, disk_bytes):
    monkeypatch.setenv("TEST_PARENT", str(os.getpid()))
    path = write(tmp_path / "t.parquet", {"text": ["w0 w1"] * 40 + ["w2 w3", "w38"]}, 40)
    typed = ["task=clm", f"data.path={path}", f"text.tokenizer={tokenizer}", *SMALL, f"cache.disk_bytes={disk_bytes}"]
    for listed, kept in [("w2", 8), ("w3", 7)]:
        Path("listed.txt").write_text(listed)
        batches = headrace.load(*typed, "data.max_bad_rows=1", prepare=without_listed).loader()
        assert {7, 8} & {id_ for batch in batches for id_ in batch["input_ids"].ravel().tolist()} == {kept}
    with pytest.raises(HeadraceError, match=r"Bad row 41 .* it is spam"):
        epoch(headrace.load(*typed, prepare=without_listed))


def word_of_a_file():
    return Path("word.txt").read_text()


def word_of_a_variable():
    return os.getenv("TEST_WORD")


def word_of_a_module():
    from lazily_imported import WORD

    return WORD


@pytest.mark.parametrize("word_of", [word_of_a_file, word_of_a_variable, word_of_a_module])
def test_ids_follow_what_prepare_reads_for_a_single_late_row(word_of, tmp_path, tokenizer, monkeypatch, tokenised):
    path = write(tmp_path / "t.parquet", {"text": ["w0 w1"] * 40 + ["rare"]}, 40)
    typed = ["task=clm", f"data.path={path}", f"text.tokenizer={tokenizer}", *SMALL]
    Path("lazily_imported.py").write_text("from its_words import WORD")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def prepare(row):
        return {"text": word_of()} if row["text"] == "rare" else row

    for word, kept, rows in [("w2", 7, 41), ("w3", 8, 41), ("w3", 8, 0), ("w2", 7, 0)]:
        Path("word.txt").write_text(word)
        Path("its_words.py").write_text(f"WORD = {word!r}")
        monkeypatch.setenv("TEST_WORD", word)
        tokenised.clear()
        ids = epoch(headrace.load(*typed, prepare=prepare))["input_ids"]
        for name in ("lazily_imported", "its_words"):
            sys.modules.pop(name, None)
        assert ({7, 8} & set(ids.ravel().tolist()), sum(tokenised)) == ({kept}, rows)


def test_ids_that_are_made_again_must_be_as_long_as_they_were_counted(texts, jobs_here):
    def prepare(row):
        return {"text": "w1 w2" if row["text"] == last and Path("asked").exists() else "w1"}

    last = sentences(70)["text"][-1]
    pipe = headrace.load("task=clm", *texts, prepare=prepare)
    epoch(pipe)
    Path("asked").touch()  # as a database might change
    pipe.storage.cache.prune(unused_since=float("inf"))
    with pytest.raises(HeadraceError, match=r"Row \d+ of .* has 4 tokens now, but had 3"):
        Source(pipe.split.index, pipe.storage).read_tokens(9)


@pytest.mark.parametrize("task", ["clm", "sft"])
def test_a_tokenizer_that_draws_its_merges_is_refused(task, texts):
    model = tokenizers.models.BPE({"e": 0, "w": 1, "1": 2, "w1": 3}, [("w", "1")], dropout=0.1)
    given = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(model), eos_token="e")
    given.save_pretrained("random")
    with pytest.raises(HeadraceError, match=r"BPE dropout of 0\.1"):
        epoch(headrace.load(f"task={task}", *texts, "text.tokenizer=./random"))


@pytest.mark.parametrize("damage", [b"", bytes(4), bytes(4096)], ids=len)
def test_entries_that_a_crash_has_emptied_are_made_again(texts, jobs_here, damage):
    expected = epoch(headrace.load("task=clm", *texts, "cache.dir=kept"))
    assert len([path.write_bytes(damage) for path in Path("kept").rglob("*.entry")]) >= 20
    assert_same(epoch(headrace.load("task=clm", *texts, "cache.dir=kept")), expected)


@pytest.mark.parametrize("typed", [[], ["data.sources.a.path=t.parquet", "data.sources.b.path=t.parquet"]])
def test_another_node_sends_only_the_tokens_that_a_ticket_uses(typed, jobs_here):
    write(Path("t.parquet"), {"text": [*documents(12, longest=3000), None, []]}, 3)
    typed = [*(typed or ["data.path=t.parquet"]), "task=clm", f"text.eos_id={EOS}", "data.max_bad_rows=9"]
    pipe, sent = headrace.load(*typed, "text.max_length=64", "loader.batch_size=32", "loader.drop_last=false"), []
    source = Source(pipe.split.index, pipe.storage)

    def fetch(wanted, visit, only):
        """Two row groups in three are another node's."""
        for key, rows in wanted.items():
            table = source.read_compact(key[1])
            if key[1] % 3:
                table, rows = only.of([key]).copy(key, table, rows), np.arange(len(rows))
                sent.append(table.nbytes)
            yield table, rows

    builder = BatchBuilder([pipe.split], lambda *arguments: list(fetch(*arguments)))
    for step in range(pipe.steps_per_epoch):
        ((batch, _),) = builder.build(Ticket(0, step, 1, 0), 1)
        assert all(np.array_equal(batch[name], array) for name, array in pipe.batch(step).items())
    assert 0 < sum(sent) < 8 * 64 * pipe.num_samples


def test_a_loader_forks_nothing_once_the_loop_has_begun(texts, monkeypatch):
    """A child would inherit whatever lock the training step holds."""
    batches = iter(headrace.load("task=clm", *texts, "cache.disk_bytes=0", prepare=lambda row: row).loader())
    next(batches)
    monkeypatch.delattr("os.fork")
    assert len(list(batches)) > 3
