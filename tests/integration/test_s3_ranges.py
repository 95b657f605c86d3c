"""Byte ranges from a real S3 server, which s3fs signs and other processes receive."""

import os
import ssl
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from botocore import auth
from werkzeug.serving import make_ssl_devcert

from headrace import forks
from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from headrace.lake.s3 import buffers, fetchers, ranges, transfer
from headrace.lake.storage import Storage
from tests.support.processes import alive, wait_until
from tests.support.s3 import KEY, SECRET, Proxy
from tests.support.tables import epoch, raw, write

pytestmark = pytest.mark.slow
CONTENT = np.random.default_rng(0).bytes(3 * fetchers.LARGE_BYTES)
SIZES = pytest.mark.parametrize("size", [1000, 2 * fetchers.LARGE_BYTES], ids=["small", "large"])


def storage_of(s3, *overrides):
    settings = load_settings([*s3.overrides, *overrides])
    return Storage(settings.storage, settings.cache)


def fetching_processes(parent=None):
    family = psutil.Process(parent).children(recursive=True)
    return [each for each in alive(family) if transfer.__file__ in each.cmdline()]


def assert_they_end(processes):
    wait_until(lambda: not alive(processes), seconds=30)


@pytest.fixture
def url(s3):
    url = f"s3://lake/{uuid.uuid4().hex}/a b+c=ü%20&?.parquet"
    s3.fs.pipe_file(url, CONTENT)
    return url


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return make_ssl_devcert(str(tmp_path_factory.mktemp("tls") / "server"), host="localhost")


@pytest.fixture
def under_tls(s3, certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate)
    with Proxy(s3.upstream_port) as proxy:
        proxy.socket = context.wrap_socket(proxy.socket, server_side=True)
        proxy.overrides.append(f"storage.options.endpoint_url=https://localhost:{proxy.server_port}")
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        yield proxy
        proxy.shutdown()


def test_any_range_is_that_of_the_object_and_takes_one_request(s3, url):
    storage, rng = storage_of(s3), np.random.default_rng(0)
    stat = storage.stat(url)
    wanted = [(0, 1), (0, len(CONTENT)), *(sorted(rng.choice(len(CONTENT), 2, False).tolist()) for _ in range(20))]
    s3.reset()
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda each: storage.read_range(url, *each), wanted))
    assert answers == [(CONTENT[start:end], stat) for start, end in wanted]
    assert len(s3.requests) == len(wanted)


def test_a_row_group_takes_one_request_for_each_run_of_needed_columns(tmp_path, s3, upload):
    write(tmp_path / "t.parquet", {name: range(10) for name in "abcde"}, 10)
    pipe = raw(upload(tmp_path), "[a,b,d,e]", *s3.overrides, "cache.disk_bytes=0")
    s3.reset()
    assert sorted(epoch(pipe)["e"]) == list(range(10))
    assert len(s3.requests) == 2 + 2  # the footer's, and no check of the version


def test_a_column_that_is_read_before_its_neighbour_is_not_fetched_again(tmp_path, s3, upload):
    path = write(tmp_path / "t.parquet", {"id": range(40), "blob": [CONTENT[:50_000]] * 40}, 40)
    pipe = raw(upload(tmp_path), "[id,blob]", *s3.overrides, "cache.disk_bytes=0")
    s3.reset()
    assert set(epoch(pipe)["blob"]) == {CONTENT[:50_000]}
    assert s3.bytes_read() < 1.1 * path.stat().st_size


def test_memory_is_used_again_but_never_while_a_range_is_in_it(s3, url):
    def address(view):
        return np.frombuffer(view, np.uint8).ctypes.data

    storage, size = storage_of(s3), fetchers.LARGE_BYTES
    part = storage.read_range(url, 0, size)[0][:10]
    other = address(storage.read_range(url, 1, size + 1)[0])
    assert address(storage.read_range(url, 2, size + 2)[0]) == other != address(part)
    assert part == CONTENT[:10]


def test_many_ranges_that_are_held_at_once_take_few_open_files(s3, url, monkeypatch):
    monkeypatch.setattr(buffers, "_MOST_BUFFERS", 4)
    monkeypatch.setattr(fetchers, "_shared", fetchers._Shared())
    storage, size = storage_of(s3), fetchers.LARGE_BYTES
    storage.read_range(url, 0, size)
    before = psutil.Process().num_fds()
    held = [storage.read_range(url, start, start + size)[0] for start in range(30)]
    assert psutil.Process().num_fds() <= before + 4
    assert held == [CONTENT[start : start + size] for start in range(30)]


@SIZES
def test_failures_are_retried_visibly_and_an_idle_connection_that_was_closed_is_none(s3, url, size, caplog):
    storage = storage_of(s3, "storage.timeout_seconds=0.5")
    s3.fail_reads("hang up", None, "cut", None, "stall", None, "throttle", None, "expire")
    for start in range(6):
        assert storage.read_range(url, start, start + size)[0] == CONTENT[start : start + size]
    assert caplog.text.count("Retry ") == 4


@SIZES
def test_a_missing_object_and_a_denial_are_named(s3, url, size):
    with pytest.raises(FileNotFoundError):
        storage_of(s3).read_range(f"{url}x", 0, size)
    s3.fault = lambda request: "deny"
    with pytest.raises(HeadraceError, match="was denied"):
        storage_of(s3).read_range(url, 0, size)


def test_s3fs_reads_what_is_in_another_region_or_shorter_than_was_asked(s3, url, caplog):
    s3.fail_reads("other region")
    assert storage_of(s3).read_range(url, 0, 10) == (CONTENT[:10], None)
    assert storage_of(s3).read_range(url, 5, len(CONTENT) + 5) == (CONTENT[5:], None)
    assert "Retry " not in caplog.text


def test_options_and_renewed_credentials_reach_the_request(s3, url, monkeypatch):
    seen, storage = [], storage_of(s3, "+storage.options.requester_pays=true")
    s3.fault = lambda request: seen.append(request.headers)
    monkeypatch.setattr(ranges, "SIGNATURE_SECONDS", 0)
    storage.read_range(url, 0, 10)
    credentials = storage.filesystem(url)[0].s3._request_signer._credentials
    monkeypatch.setattr(credentials, "access_key", "renewed")
    s3.fault = lambda request: seen.append(request.headers) or "throttle"
    with pytest.raises(OSError, match="SlowDown"):
        ranges.read(*storage.filesystem(url), start=0, end=10)
    assert seen[0]["x-amz-request-payer"] == "requester"
    assert f"Credential={KEY}/" in seen[0]["Authorization"] and "Credential=renewed/" in seen[1]["Authorization"]


def test_a_new_client_does_not_use_the_signature_of_the_one_before(s3, url, monkeypatch):
    storage, signers, sign = storage_of(s3), [], ranges.signing.sign
    monkeypatch.setattr(ranges, "SIGNATURE_SECONDS", 1000)
    monkeypatch.setattr(ranges.signing, "sign", lambda fs, path: signers.append(fs) or sign(fs, path))
    for _ in range(2):
        assert storage.read_range(url, 0, 10)[0] == storage.read_range(url, 0, 10)[0] == CONTENT[:10]
        type(s3.fs).clear_instance_cache()
    assert len(signers) == 2 and signers[0] is not signers[1]


def test_botocores_own_retries_act(s3, url):
    storage = storage_of(s3, "storage.retries=0", "+storage.options.config_kwargs.retries.total_max_attempts=3")
    s3.fail_reads("throttle", "throttle")
    assert storage.read_range(url, 0, 10)[0] == CONTENT[:10]


def test_a_server_that_ignores_ranges_is_named(tmp_path, s3, upload, monkeypatch):
    write(tmp_path / "t.parquet", {"id": range(1000)})
    monkeypatch.setattr("botocore.auth.SIGNED_HEADERS_BLACKLIST", [*auth.SIGNED_HEADERS_BLACKLIST, "range"])
    s3.fault = lambda request: "ignore range"
    with pytest.raises(HeadraceError, match="sends a whole file when it is asked for a range"):
        raw(upload(tmp_path), "[id]", *s3.overrides)


def test_a_proxy_is_not_bypassed(s3, url):
    settings = [
        f"storage.options.endpoint_url={s3.direct_url}",
        f"+storage.options.config_kwargs.proxies.http={s3.url}",
    ]
    s3.fault = lambda request: "deny"
    with pytest.raises(HeadraceError, match="was denied"):
        storage_of(s3, *settings).read_range(url, 0, 10)


@SIZES
def test_a_server_is_trusted_only_as_the_options_say(under_tls, certificate, url, size, monkeypatch):
    def read(*overrides):
        return storage_of(under_tls, "storage.retries=0", *overrides).read_range(url, 0, size)[0]

    for name in ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    assert read(f"+storage.options.client_kwargs.verify={certificate[0]}") == CONTENT[:size]
    assert read("+storage.options.client_kwargs.verify=false") == CONTENT[:size]
    with pytest.raises(HeadraceError, match="certificate verify failed"):
        read()
    by_address = f"storage.options.endpoint_url=https://127.0.0.1:{under_tls.server_port}"
    with pytest.raises(HeadraceError, match="mismatch"):
        read(f"+storage.options.client_kwargs.verify={certificate[0]}", by_address)
    monkeypatch.setenv("AWS_CA_BUNDLE", certificate[0])
    assert read("storage.threads=3") == CONTENT[:size]  # with a new client


def test_killed_fetchers_are_replaced_and_a_forked_child_has_its_own(s3, url):
    def is_read(start):
        return storage.read_range(url, start, len(CONTENT))[0] == CONTENT[start:]

    storage = storage_of(s3)
    assert is_read(0)
    for process in (killed := fetching_processes()):
        process.kill()
    assert_they_end(killed)
    assert killed and is_read(1)
    held = storage.read_range(url, 0, len(CONTENT))[0]
    with forks.paused():
        child = forks.fork()
    if not child:
        del held
        os._exit(0 if is_read(2) and fetching_processes() else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert held == CONTENT and is_read(3)


@pytest.mark.parametrize("end", ["is idle", "is killed"])
def test_fetchers_end_when_their_process(s3, url, end):
    script = (
        "import s3fs, sys; from headrace.lake.s3 import fetchers, ranges\n"
        f"fetchers.IDLE_SECONDS = {0.5 if end == 'is idle' else 1000}\n"
        f"fs = s3fs.S3FileSystem(key={KEY!r}, secret={SECRET!r}, endpoint_url={s3.url!r})\n"
        f"ranges.read(fs, {url!r}, start=0, end={len(CONTENT)}); sys.stdin.read()"
    )
    has_asked, may_answer = threading.Event(), threading.Event()
    s3.fault = lambda request: has_asked.set() or (may_answer.wait(30) and None)
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as process:
        assert has_asked.wait(60)
        started = fetching_processes(process.pid)
        assert len(started) == 2
        may_answer.set() if end == "is idle" else process.kill()
        assert_they_end(started)
    may_answer.set()
