"""The files that cells name on a real S3 server: what is requested, and when."""

import io
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from headrace import fields, load
from headrace.batching.builder import builder_on_demand
from headrace.cells import remote
from headrace.errors import HeadraceError
from headrace.lake.s3 import bucket_signing
from headrace.lake.source import Source
from headrace.order.tickets import Ticket
from tests.integration.test_engines import engine, on_both  # noqa: F401
from tests.integration.test_s3_ranges import certificate, under_tls  # noqa: F401
from tests.support.loaders import assert_are_steps, drain
from tests.support.media import in_order, moving, reasons, sound, video, wave
from tests.support.processes import wait_until
from tests.support.tables import assert_same, encode, epoch, photos, pixels, write

ROWS = 32
NAMES = [f"{row}.png" for row in range(ROWS)]
IN_TURN = ["shuffle.enabled=false", "loader.ticket_steps=1", "loader.prefetch_tickets=1", "loader.actors=1"]


class Lake:
    """A table on a disk, whose cells name files that are both there and on S3."""

    def __init__(self, folder, s3, upload):
        self.folder, self.s3, self.upload = folder, s3, upload

    def fill(self, files, **columns):
        (self.folder / "files").mkdir()
        for name, content in files.items():
            (self.folder / "files" / name).write_bytes(content)
        self.url = self.upload(self.folder / "files")
        self.table = write(self.folder / "t.parquet", columns, 8)
        self.remote = [*self.s3.overrides, f"data.image_root={self.url}", f"cache.dir={self.folder}/cache"]
        self.local = f"data.image_root={self.folder}/files"
        return self

    def open(self, *overrides):
        """With `data.image_bits`, opening it fetches no file."""
        return photos(self.table, *self.remote, "data.image_bits=16", *overrides)

    def requested(self):
        return Counter(request.path.rpartition("/")[2] for request in self.s3.requests)

    def put(self, name, content):
        self.s3.fs.pipe_file(f"{self.url}/{name}", content)


@pytest.fixture
def empty_lake(tmp_path, s3, upload):
    return Lake(tmp_path, s3, upload)


@pytest.fixture
def lake(empty_lake):
    files = {name: encode(pixels(row, 16, 16), "PNG") for row, name in enumerate(NAMES)}
    return empty_lake.fill(files, image=NAMES, label=[0, 1] * (ROWS // 2))


@pytest.fixture(params=["threads", "processes"])
def workers(request, monkeypatch):
    monkeypatch.setattr("headrace.local.stream._suits_threads", lambda *_: request.param == "threads")


def fetching_threads():
    return [thread for thread in threading.enumerate() if thread.name == "headrace-files"]


@on_both(pytest.mark.slow)
def test_each_file_is_requested_once_in_an_epoch_and_by_its_own_rank(lake, engine):  # noqa: F811
    typed = [engine, "train.epochs=1", "loader.actors=2", "loader.ticket_steps=1", "cache.disk_bytes=0"]
    reference = photos(lake.table, lake.local)
    assert_are_steps(drain(lake.open(*typed).feed(world_size=2)), reference, range(4))
    assert lake.requested() == Counter(NAMES)
    if engine == "engine=local":
        lake.s3.reset()
        rows = np.concatenate([own["row_id"] for own in lake.open(*typed).feed(2).batches(1)])
        assert lake.requested() == Counter(NAMES[row] for row in rows)


@on_both(pytest.mark.slow)
def test_the_next_tickets_files_are_requested_while_one_waits(lake, engine):  # noqa: F811
    has_seen_the_next = threading.Event()

    def hold_the_first(request):
        if request.path.endswith("/15.png"):
            has_seen_the_next.set()
        return "deny" if request.path.endswith("/0.png") and not has_seen_the_next.wait(30) else None

    pipe = lake.open(engine, *IN_TURN, "loader.prefetch_tickets=2", "train.epochs=1")
    lake.s3.fault = hold_the_first
    assert len(list(pipe.feed().batches())) == 4
    assert lake.requested() == Counter(NAMES)


def test_the_files_of_every_bucket_in_a_ticket_are_known_ahead(lake):
    pipe = lake.open("buckets.by=label", "buckets.batch_size=[4,8]", "buckets.image_size=[8,12]")
    builder, ticket = builder_on_demand(pipe.split, Source(pipe.split.index, pipe.storage), "auto"), Ticket(0, 1, 4, 1)
    named = [pipe.split.samples.named_paths(rows) for rows in builder.stored_rows(ticket, 2)]
    expected = [NAMES[row] for batch, _ in builder.build(ticket, 2) for row in batch["row_id"]]
    assert sorted(path for ((_, paths),) in named for path in paths) == sorted(expected)


def test_a_run_asks_once_for_each_file_and_a_later_one_gets_only_what_has_changed(lake):
    pipe = lake.open("augment=none")
    before = epoch(pipe)
    epoch(pipe, 1)
    assert lake.requested() == Counter(NAMES)
    lake.put("3.png", content := encode(pixels(99, 16, 16), "PNG"))
    lake.s3.reset()
    later = lake.open("augment=none")
    before["image"][before["row_id"] == 3] = pixels(99, 16, 16)
    assert_same(epoch(later), before)
    epoch(later, 1)
    assert lake.requested() == Counter(NAMES)
    assert lake.s3.bytes_read() == len(content)
    lake.s3.fs.rm_file(f"{lake.url}/3.png")
    with pytest.raises(HeadraceError, match=r"3\.png does not exist"):
        epoch(lake.open())


def test_a_run_that_goes_on_does_not_vouch_for_a_file_to_a_later_one(lake):
    typed = ["augment=none", "shuffle.enabled=false"]
    (earlier := lake.open(*typed)).batch(0)
    lake.put("0.png", encode(pixels(99, 16, 16), "PNG"))
    later = lake.open(*typed)
    earlier.batch(0)
    np.testing.assert_array_equal(later.batch(0)["image"][0], pixels(99, 16, 16))


def test_a_small_disk_cache_keeps_what_fits_and_the_rest_is_fetched_in_each_epoch(lake):
    limit = sum(path.stat().st_size for path in (lake.folder / "files").iterdir()) // 2
    pipe = lake.open(f"cache.disk_bytes={limit}")
    epoch(pipe)
    lake.s3.reset()
    assert_same(epoch(pipe, 1), epoch(photos(lake.table, lake.local), 1))
    assert ROWS / 2 <= len(lake.requested()) == len(lake.s3.requests) < ROWS
    assert sum(path.stat().st_size for path in (lake.folder / "cache").rglob("*.entry")) <= limit


def test_an_error_waits_for_its_row_and_a_closed_loader_fetches_no_more(lake, workers):
    loader = lake.open(*IN_TURN, "storage.retries=0").loader()
    lake.s3.fault = lambda request: "deny" if "/9.png" in request.path else None
    batches = iter(loader)
    assert next(batches)["row_id"].tolist() == list(range(8))
    with pytest.raises(HeadraceError, match=r"Access to .*9\.png was denied"):
        next(batches)
    loader.close()
    wait_until(lambda: not fetching_threads(), seconds=20)
    assert "31.png" not in lake.requested()


def test_files_that_wait_their_turn_are_dropped_when_the_loader_closes(lake, monkeypatch):
    monkeypatch.setattr("headrace.local.stream._suits_threads", lambda *_: True)
    loader, is_closed = lake.open(*IN_TURN, "storage.threads=1").loader(), threading.Event()
    lake.s3.fault = lambda request: int(Path(request.path).stem) >= 8 and is_closed.wait(30) and None
    next(batches := iter(loader))
    loader.close()
    is_closed.set()
    wait_until(lambda: not fetching_threads(), seconds=20)
    assert set(lake.requested()) <= set(NAMES[:10])
    del batches


def test_without_room_only_the_files_that_are_needed_are_fetched(lake, workers, monkeypatch):
    monkeypatch.setattr("headrace.cells.downloads.AHEAD_BYTES", 0)
    batches = lake.open(*IN_TURN, "engine=local", "train.epochs=1").feed().batches()
    first = next(batches)  # which sets the worker to the second ticket, and tells it of the third
    wait_until(lambda: len(lake.requested()) >= 16)
    assert lake.requested() == Counter(NAMES[:16])
    assert_are_steps([first, *batches], photos(lake.table, lake.local, *IN_TURN), range(4))


def test_masks_lists_sounds_videos_and_sources_are_fetched_ahead_too(empty_lake, monkeypatch):
    def mask(row):
        Image.fromarray((pixels(row, 16, 16)[:, :, 0] > 128).astype(np.uint8)).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    makers = {"image": lambda row: encode(pixels(row, 16, 16)), "mask": mask, "page": lambda row: encode(pixels(row))}
    makers |= {"audio": lambda row: sound(wave(row, 800)), "video": lambda row: video(moving(row, 2))}
    files = {f"{kind} é+{row}": make(row) for kind, make in makers.items() for row in range(4)}
    columns = {kind: [f"{kind} é+{row}" for row in range(4)] for kind in makers}
    columns["page"] = [[own, own] for own in columns["page"]]
    columns["audio"] = [{"bytes": b"", "path": own} for own in columns["audio"]]
    lake = empty_lake.fill(files, **columns)
    chosen = {"page": fields.Image(), "again": fields.Image(column="page"), "audio": fields.Audio()}
    chosen["video"] = fields.Video(frames=2)
    typed = ["task=segment", "image_size=16", "loader.batch_size=2", "cache.disk_bytes=0", "train.epochs=1", *IN_TURN]
    monkeypatch.setattr("headrace.local.stream._suits_threads", lambda *_: True)
    in_sources = f"data.sources={{one: {{path: {lake.table}, image_root: {lake.url!r}}}}}"
    for table in ([f"data.path={lake.table}", *lake.remote], [in_sources, *lake.s3.overrides]):
        lake.s3.reset()
        pipe, of_the_next = load(*table, *typed, "engine=local", fields=chosen), threading.Semaphore(0)

        def hold_the_first(request, seen=of_the_next):
            if request.path.endswith("3"):
                seen.release()
            is_late = "image" in request.path and request.path.endswith("0")
            return "deny" if is_late and not all(seen.acquire(timeout=10) for _ in makers) else None

        lake.s3.reset()
        lake.s3.fault = hold_the_first
        _, second = pipe.feed().batches()
        lake.s3.fault = lambda _: None
        assert list(lake.requested().values()) == [1] * len(files)
        assert_same(second, pipe.batch(1))


def test_files_that_break_a_rule_are_bad_rows_and_are_neither_read_nor_kept(empty_lake, monkeypatch):
    for module in ("paths", "remote"):
        monkeypatch.setattr(f"headrace.cells.{module}.LARGE_BYTES", 2000)
    monkeypatch.setattr("headrace.images.cells._MOST_OTHER_BYTES", 4000)
    image = encode(pixels(0, 8, 8), "PNG")
    files = {"good": image, "large": image.ljust(3000), "huge": image.ljust(9000), "empty": b""}
    files |= {"text": b"a secret", "long text": b"a secret" * 400}
    lake = empty_lake.fill(files, image=["good"])
    cells, chosen = [*files, "absent", "../outside", "s3://other/key"], {"image": fields.Image()}
    typed = [*lake.remote, "data.image_bits=16", "data.max_pixels=100", "image_size=8"]
    for run in ("cold", "warm"):
        pipe = in_order(lake.folder / run, {"image": cells}, chosen, *typed)
        lake.s3.reset()
        bad = {cells[row]: reason for row, reason in reasons(pipe).items()}
        words = {"huge": "is larger than", "empty": "is not a file with content", "absent": "does not exist"}
        words |= {"text": "is not an image", "long text": "is not an image"}
        words |= {"../outside": "lies outside", "s3://other/key": "lies outside"}
        assert {name: words.get(name, "?") in reason for name, reason in bad.items()} == dict.fromkeys(words, True)
        assert not {"outside", "key"} & set(lake.requested())
        large = {request.path.rpartition("/")[2] for request in lake.s3.reads() if request.bytes > 2000}
        assert large == ({"large"} if run == "cold" else set())
    kept = [path.read_bytes() for path in (lake.folder / "cache").rglob("*.entry")]
    assert not [content for content in kept if b"secret" in content or len(content) > 4000]


@pytest.mark.parametrize("fault", ["throttle", "cut", "drop", "hang up", "ignore range", "other region"])
def test_a_failed_request_is_made_again(lake, fault):
    pipe = lake.open()
    lake.s3.fail_reads(fault)
    assert_same(epoch(pipe), epoch(photos(lake.table, lake.local)))


def test_under_tls_a_file_takes_one_request_to_a_server_that_is_trusted(lake, under_tls, certificate):  # noqa: F811
    pipe = lake.open(*under_tls.overrides, f"+storage.options.client_kwargs.verify={certificate[0]}")
    assert_same(epoch(pipe), epoch(photos(lake.table, lake.local)))
    assert len(under_tls.requests) == ROWS
    with pytest.raises(HeadraceError, match="certificate verify failed"):
        lake.open(*under_tls.overrides, "storage.retries=0").batch(0)


def test_storage_that_needs_its_own_client_is_cached_and_checked_as_well(lake, monkeypatch):
    monkeypatch.setattr(remote.Objects, "start_of", lambda *_, **__: None)
    typed = ["augment=none", "shuffle.enabled=false"]
    pipe = lake.open(*typed)
    assert_same(pipe.batch(0), pipe.batch(0))
    assert lake.requested() == Counter(2 * NAMES[:8])
    lake.put("0.png", encode(pixels(99, 16, 16), "PNG"))
    lake.s3.reset()
    np.testing.assert_array_equal(lake.open(*typed).batch(0)["image"][0], pixels(99, 16, 16))
    assert len(lake.s3.reads()) == 1


@pytest.mark.parametrize("options", [{}, {"token": "a session"}, {"requester_pays": True}])
def test_a_pattern_signs_as_botocore_does_or_is_not_used(s3, options, monkeypatch):
    fs = type(s3.fs)(**s3.fs.storage_options | options)
    assert bucket_signing.pattern(fs, "lake/a é+%~/b.png")  # which has compared the two signatures
    monkeypatch.setattr(bucket_signing._Signer, "authorization", lambda *_: "another")
    assert bucket_signing.pattern(fs, "lake/a.png") is None
