"""The local engine's shared row store: one cache of row groups for all ranks and workers of a job on a machine.

The first rank to start hosts it, on threads. Each row group is an Arrow file in memory, which the host hands to workers
as an open file, and which they map without a copy. Neither the files nor the host's socket has a path, so a killed
process leaves nothing behind. If the host ends before the other ranks, one of them takes its place.
"""

import errno
import os
import resource
import socket
import struct
import threading
import traceback
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from hashlib import sha256
from io import FileIO
from typing import Any

import numpy as np
import pyarrow as pa

from headrace import forks
from headrace.background import in_background, unless_closed
from headrace.batching.split import Split
from headrace.batching.store_client import StoreClient
from headrace.errors import HeadraceError
from headrace.handles import memory_file, not_inherited
from headrace.lake.group_cache import GroupCache
from headrace.lake.streams import from_bytes, to_bytes
from headrace.local import launcher
from headrace.local.channel import Channel
from headrace.local.row_cache import RowCache, StoreOptions
from headrace.order.access_order import AccessOrder, GroupKey
from headrace.samples.rows import Fetch, Needed, Part, with_hints

_MOST_GROUPS = 16_000  # a process may have about 65,000 mappings, and a group takes up to two
_SPARE_FILES = 1024
_TINY_BYTES = 2**17
_ANSWER_SECONDS = 3


class RowStore(RowCache):
    """A rank's handle on its machine's row store. In a world of one, only this rank's workers use it."""

    def __init__(self, options: StoreOptions, splits: Sequence[Split], world: launcher.World, *, clients: int) -> None:
        super().__init__(options, splits, world, clients=clients)
        tables = [
            (split.index.root, split.index.fingerprint(), split.training, split.batcher.first_step) for split in splits
        ]
        job = (launcher.job_id(), world.size) if world.size > 1 else uuid.uuid4()
        identity = repr([os.getuid(), job, tables, options.key])
        self.address = f"\0headrace-{sha256(identity.encode()).hexdigest()[:32]}"  # in Linux's abstract namespace
        self._host: _Host | None = None
        self._lock, self._is_closed = threading.Lock(), False

    def ensure_hosted(self) -> None:
        """Starts to host the store, unless some process already does."""
        with self._lock:
            if self._host or self._is_closed:
                return
            listener = not_inherited(socket.socket(socket.AF_UNIX))
            try:
                listener.bind(self.address)
            except OSError as error:
                listener.close()
                if error.errno != errno.EADDRINUSE:
                    raise
                return
            listener.listen(socket.SOMAXCONN)
            self._host = _Host(listener, self._new_shared_cache(), self.serve)

    def _new_shared_cache(self) -> GroupCache[FileIO | bytes]:
        """If the table has more row groups than there may be files, its tiny ones are kept as bytes, and copied."""
        is_tiny = [split.order.group_bytes < _TINY_BYTES for split in self._splits]
        groups = sum(map(len, is_tiny))
        most_files = _allow_open_files(groups)

        def keep(key: GroupKey, table: pa.Table, hint_bytes: int) -> FileIO | bytes:
            return to_bytes(table) if groups > most_files and is_tiny[key[0]][key[1]] else _to_file(table, hint_bytes)

        larger_groups = groups - sum(mask.sum() for mask in is_tiny)
        return self._new_cache(keep, most_files if larger_groups > most_files else groups)

    def client(self) -> Fetch:
        """A new connection, for one worker."""
        return _Client(self.address, self.access_order, self._world.rank)

    def counts(self) -> dict[str, int]:
        """The counters of `GroupCache.counts`, or none if the store's host has just ended or stands still."""
        try:
            channel = _connect(self.address, _ANSWER_SECONDS)
            channel.send(None)
            return channel.receive()
        except OSError:
            return {}

    def close(self) -> None:
        with self._lock:
            host, self._host, self._is_closed = self._host, None, True
        if host:
            host.close()


def _allow_open_files(groups: int) -> int:
    """Raises this process's limit on open files if the table needs that. Returns how many groups may be files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(hard, 2 * min(groups, _MOST_GROUPS) + _SPARE_FILES)
    if wanted > soft and groups > soft // 8:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        soft = wanted
    return min(_MOST_GROUPS, soft // 2)


def _to_file(table: pa.Table, hint_bytes: int) -> FileIO:
    """A file with the table, and after it zeros for the rows' hints."""
    try:
        file = not_inherited(memory_file("rows"))
        with pa.OSFile(f"/proc/self/fd/{file.fileno()}", "wb") as sink, pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        file.truncate(file.seek(0, os.SEEK_END) + hint_bytes)
    except OSError as error:
        raise HeadraceError(
            f"Cannot keep a row group in memory ({error}). Raise `ulimit -n`, or lower shuffle.window_bytes."
        ) from None
    return file


def _map(file: FileIO) -> pa.Table:
    """The table in a file, as views of its memory, which stay valid after the file has been closed here."""
    path = f"/proc/self/fd/{file.fileno()}"
    with file, pa.memory_map(path) as source:
        table = pa.ipc.open_stream(source).read_all()
        if source.tell() == source.size():
            return table
        with pa.memory_map(path, "r+") as writable:
            writable.seek(source.tell())
            return with_hints(table, writable.read_buffer())


def _is_same_user(connection: socket.socket) -> bool:
    """Anyone may use an abstract address, and messages are pickles, so each end checks the other."""
    _pid, uid, _gid = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return uid == os.geteuid()


def _connect(address: str, timeout_seconds: float | None = None) -> Channel:
    connection = not_inherited(socket.socket(socket.AF_UNIX))
    channel = Channel(connection, timeout_seconds)
    connection.connect(address)
    if not _is_same_user(connection):
        raise HeadraceError("Another user's process has taken the address of this job's row store.")
    return channel


class _Host:
    """Answers each worker from the cache, on a thread for each connection."""

    def __init__(
        self, listener: socket.socket, cache: GroupCache[FileIO | bytes], note_rank: Callable[[int], None]
    ) -> None:
        self._listener, self._cache, self._note_rank = listener, cache, note_rank
        self._channels: set[Channel] = set()
        self._is_closed = False
        listener.settimeout(None)
        self._accepting = in_background(self._accept)

    def _accept(self) -> None:
        with self._listener, suppress(OSError):  # which is how `close` ends the wait
            while True:
                connection = not_inherited(self._listener.accept()[0])
                channel = Channel(connection)
                if _is_same_user(connection):
                    self._channels.add(channel)
                    in_background(self._serve, channel)
                del channel, connection

    def _serve(self, channel: Channel) -> None:
        # An error that reached the thread's future would be a cycle, and keep the socket open until a collection.
        with suppress(Exception):
            while True:
                self._answer(channel, channel.receive())
        channel.hang_up()
        self._channels.discard(channel)

    def _answer(self, channel: Channel, request: Any) -> None:
        """A request is the keys of some row groups with the worker's visit and rank, or None for the counters."""
        if request is None:
            channel.send(self._cache.counts())
            return
        keys, visit, rank = request
        self._note_rank(rank)
        try:
            with forks.working():
                groups = self._cache.get(keys, visit=visit, client=id(channel))
        except Exception as error:
            if self._is_closed:
                raise
            channel.send(error if isinstance(error, HeadraceError) else RuntimeError(traceback.format_exc()))
            return
        channel.send((self._cache.keeps_all, [group if isinstance(group, bytes) else None for group in groups]))
        channel.send_files([group for group in groups if not isinstance(group, bytes)])
        self._cache.lift_throttle()  # reading further ahead would have delayed the first batch

    def close(self) -> None:
        self._is_closed = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        wait([self._accepting], 1)  # which frees the address for the next host
        for channel in list(self._channels):
            channel.hang_up()
        self._cache.close()


class HostGone(Exception):
    """The rank that hosted the store has ended. Call `RowStore.ensure_hosted`, and try again."""


class _Client(StoreClient):
    """One worker's connection to the row store, from which it maps whole row groups."""

    def __init__(self, address: str, access_order: AccessOrder, rank: int) -> None:
        super().__init__(access_order)
        self._address, self._rank = address, rank
        self._channel: Channel | None = None

    def _request(self, missing: dict[GroupKey, np.ndarray], only: Needed, has_moved: bool) -> dict[GroupKey, Part]:
        try:
            channel = self._channel = self._channel or _connect(self._address)
            channel.send((list(missing), self._visit, self._rank))
            if isinstance(answer := unless_closed(channel.receive), Exception):  # the host may be another rank
                raise answer
            self._keeps_all, copies = answer
            mapped = map(_map, channel.receive_files(copies.count(None)))
            for key, copy in zip(missing, copies, strict=True):
                self._mapped[key] = next(mapped) if copy is None else from_bytes(copy)
        except ConnectionError:
            self._channel = None
            raise HostGone from None
        return {}
