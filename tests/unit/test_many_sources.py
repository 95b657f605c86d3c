"""What a mixture pays for once, and not once for each source. Nothing here is timed."""

import pickle
import threading

import fsspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import headrace
from headrace.config import compose
from headrace.lake import listing, overlap, threads
from headrace.lake.row_lengths import RowLengths
from headrace.local.engine import LocalEngine
from headrace.order import interleave
from headrace.order.access_order import AccessOrder
from headrace.order.base import NEVER
from headrace.tables.indexed import still_valid
from headrace.text import sharing, vocabulary
from tests.support.tables import assert_same, epoch, write
from tests.support.texts import WORDS, save_tokenizer, sentences

SOURCES = 8


def calls_of(monkeypatch, owner, name):
    """The arguments of each call from now on."""
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: calls.append(args) or original(*args, **options))
    return calls


@pytest.fixture
def texts(tmp_path, tokenizer):
    """The overrides of a mixture whose sources have two row groups each."""
    columns = sentences(10 * SOURCES)
    paths = [
        write(tmp_path / f"{n}.parquet", {name: own[n::SOURCES] for name, own in columns.items()}, 5)
        for n in range(SOURCES)
    ]
    sources = [f"data.sources.s{n}.path={path}" for n, path in enumerate(paths)]
    return [f"text.tokenizer={tokenizer}", "text.max_length=16", "loader.batch_size=8", *sources]


@pytest.mark.parametrize("task", ["clm", "text"])
def test_sources_share_one_tokenizer(task, texts, jobs_here, monkeypatch):
    sharing._tokenizer.cache_clear()
    loaded = calls_of(monkeypatch, vocabulary, "load_tokenizer")
    built = calls_of(monkeypatch, vocabulary.Vocabulary, "new_tokenizer")
    pipe = headrace.load(f"task={task}", *texts)
    assert {source for step in range(4) for source in pipe.batch(step)["source"]} == set(range(SOURCES))
    assert (len(loaded), len(built)) == (1, 1)
    assert pickle.dumps(pipe.split).count(pipe.split.samples.vocabulary.definition.encode()) == 1


def test_a_later_pipeline_reads_a_changed_tokenizer(texts, tmp_path, jobs_here):
    ids = []
    for words in (WORDS, WORDS[::-1]):
        folder = save_tokenizer(tmp_path / "own", words)
        ids.append(headrace.load("task=clm", *texts, f"text.tokenizer={folder}").batch(0)["input_ids"])
    is_word = ids[0] >= 5
    assert is_word.any() and (ids[0] + ids[1])[is_word].tolist() == [49] * is_word.sum()


@pytest.mark.parametrize("disk_bytes", ["0", "1GiB"])
def test_one_job_counts_all_sources_in_whatever_order_it_ends(disk_bytes, texts, tmp_path, monkeypatch):
    jobs, direction = [], 1

    def run(self, work, items, *_):
        jobs.append(list(items))
        return (work(item, False) for item in items[::direction])

    monkeypatch.setattr(LocalEngine, "_map", run)
    in_order = headrace.load("task=clm", *texts, "cache.disk_bytes=0")
    direction = -1
    pipe = headrace.load("task=clm", *texts, f"cache.disk_bytes={disk_bytes}", f"cache.dir={tmp_path}/cache")
    assert jobs == [list(range(2 * SOURCES))] * 2
    assert_same(epoch(pipe), epoch(in_order))


def test_only_what_the_cache_lacks_is_counted_even_if_it_is_lost_meanwhile(texts, jobs_here, monkeypatch):
    expected = epoch(headrace.load("task=clm", *texts))
    jobs, looks, cached = calls_of(monkeypatch, LocalEngine, "run_table_job"), [], RowLengths.cached

    def unless_lost(self, identity):
        looks.append(identity)
        is_lost = "/5.parquet" in identity and looks.count(identity) > 1
        return None if is_lost or "/1.parquet" in identity or "/6.parquet" in identity else cached(self, identity)

    monkeypatch.setattr(RowLengths, "cached", unless_lost)
    assert_same(epoch(headrace.load("task=clm", *texts)), expected)
    assert [items for _, _, items, *_ in jobs] == [[2, 3, 12, 13], [10, 11]]


def test_a_cache_learns_when_a_group_is_next_needed_without_counting_the_other_sources(texts, monkeypatch):
    pipe = headrace.load("task=raw", "data.keep=[label]", *texts[2:], "loader.batch_size=1")
    access_order = AccessOrder([pipe.split.batcher])
    access_order.next_visit((0, 0), 1)
    whole_counts = calls_of(monkeypatch, interleave.Interleave, "counts_before")
    totals = calls_of(monkeypatch, interleave.Interleave, "_cut_total")
    assert [access_order.next_visit((0, group), 1) for group in range(2 * SOURCES)] == [1] * 2 * SOURCES
    assert not whole_counts and len(totals) < 20 * 2 * SOURCES


@given(st.lists(st.integers(1, 30), min_size=2, max_size=5), st.integers(1, 9), st.integers(0, 80))
def test_the_step_that_draws_a_sample_is_that_of_a_replay(weights, batch_size, earliest):
    first, *others = ({0: weight} for weight in weights)
    mixed = interleave.Interleave([first | {20: 0, 40: 3, 90: 0}, *others], batch_size)
    steps = np.repeat(np.arange(90), [mixed.counts(step)[0] for step in range(90)]).tolist()
    numbers = range(mixed.count_before(0, earliest), len(steps) + 1)
    expected = [step for step in steps if step >= earliest] + [NEVER]
    assert [mixed.step_that_draws(0, number, earliest) for number in numbers] == expected


def test_sources_of_one_table_list_its_validation_rows_once(tmp_path, monkeypatch):
    path = write(tmp_path / "t.parquet", {"id": range(400)})
    sources = {f"s{n}": {"path": path, "filter": f"id % {SOURCES} = {n}"} for n in range(SOURCES)}
    listed = calls_of(monkeypatch, overlap, "stored_rows")
    pipe = headrace.load("task=raw", data={"sources": sources, "keep": ["id"], "val_fraction": 0.3})
    assert pipe.num_rows + pipe.validation.num_rows == 400
    assert len(listed) == 2 * SOURCES


def test_sources_of_one_table_list_its_files_once_and_again_for_a_resume(tmp_path, monkeypatch):
    for part in range(SOURCES):
        write(tmp_path / f"t/part={part}/0.parquet", {"id": [part] * 4})
    sources = {f"s{n}": {"path": tmp_path / "t", "filter": f"part = {n}"} for n in range(SOURCES)}
    settings = {"task": "raw", "data": {"sources": sources, "keep": ["id"]}, "loader": {"batch_size": 8}}
    listed = calls_of(monkeypatch, listing, "list_table")
    pipe = headrace.load(**settings)
    rows = epoch(pipe)
    assert (rows["id"] == rows["source"]).all() and len(listed) == 1
    assert still_valid(pipe.tables, pipe.settings, pipe.storage).fingerprints() == pipe.tables.fingerprints()
    assert len(listed) == 2


def test_remote_sources_are_indexed_on_threads_and_keep_their_order(texts, tmp_path, monkeypatch):
    for path in tmp_path.glob("*.parquet"):
        fsspec.filesystem("memory").pipe(str(path), path.read_bytes())
    on_disk = ["task=raw", "data.keep=[label]", "storage.threads=2", *texts[2:]]
    expected, listers, list_table = epoch(headrace.load(*on_disk)), set(), listing.list_table
    monkeypatch.setattr(threads, "_QUICK_SECONDS", 0)
    monkeypatch.setattr(listing, "list_table", lambda *args: listers.add(threading.get_ident()) or list_table(*args))
    pipe = headrace.load(*(typed.replace(".path=", ".path=memory://") for typed in on_disk))
    assert_same(epoch(pipe), expected)
    assert len(listers) > 1


@pytest.mark.parametrize(
    "more",
    [
        [],
        [
            "data.sources.a.path=[x, 'y z']",
            "+data.sources.b.path=s3://lake/day=1/*.parquet",
            "data.sources.b.version=3",
        ],
        ["data.sources.a.weight={0:1,5:2}", "data.sources.a.weight={0:3,9:0}", "data.sources.b.weight=1e-3"],
        ["data.sources.a.filter=x = 'y'", "data.sources.a.val_path=null", "data.sources.b.columns.text=007"],
        [
            "data.sources.a.path=${data.sources.b.path}/é",
            "data.sources.b.path='1'",
            "data.sources.c-4.path=.",
            "data.sources.c-4.weight=1",
        ],
        ["~data.sources.a", "data.sources.c.path=c", "data.sources.c.weight=0", "data.sources.a={path:z,weight:1}"],
        ["data.sources={a:{path:later}}", "data.sources.b.weight=10"],
    ],
)
def test_overrides_of_a_source_mean_what_they_do_to_hydra(more, monkeypatch):
    typed = [f"data.sources.{own}" for own in ("b.path=/b", "b.weight=0.25", "a.path=12", "a.weight=3")] + more
    ours = compose.load_settings(typed).data.sources
    monkeypatch.setattr(compose, "without_sources", lambda typed: (typed, []))
    assert list(ours.items()) == list(compose.load_settings(typed).data.sources.items())


def test_hydra_is_spared_the_overrides_of_single_sources(texts, monkeypatch):
    composed = calls_of(monkeypatch, compose, "compose")
    assert len(compose.load_settings(texts[2:]).data.sources) == SOURCES
    assert [overrides for _, overrides in composed] == [["++loader.batch_size=8"]]
