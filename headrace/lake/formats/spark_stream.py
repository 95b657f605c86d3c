"""Leaves out the files that a Spark stream has not committed, such as the output of a failed attempt."""

import json
import re
from collections import defaultdict
from itertools import chain
from urllib.parse import unquote

from headrace.errors import HeadraceError
from headrace.lake.formats.base import TableFormat
from headrace.lake.storage import Storage
from headrace.lake.threads import in_parallel

_BATCH = re.compile(r"(\d+)(\.compact)?")


class SparkStream(TableFormat):
    name, log_folder, has_versions = "Spark stream", "_spark_metadata", False

    def uncommitted(self, storage: Storage, table: str, urls: list[str]) -> list[str]:
        log = f"{table}/{self.log_folder}"
        batches = list(filter(None, map(_BATCH.fullmatch, storage.walk(log))))
        first = max((int(batch[1]) for batch in batches if batch[2]), default=0)  # a compaction holds all before
        numbers = {f"{log}/{batch[0]}": int(batch[1]) for batch in batches if int(batch[1]) >= first}
        if gaps := set(range(first, max(numbers.values(), default=0))) - set(numbers.values()):
            raise HeadraceError(f"The log {log} lacks batch {min(gaps)}, so its files cannot be told. Restore it.")
        by_name = defaultdict(list)  # the log has the writer's own URLs, so files are matched by how those end
        for path in chain(*in_parallel(storage.threads, lambda url: _added_paths(storage, url), numbers)):
            by_name[path.rpartition("/")[2]].append(path)
        return [
            url
            for url in urls
            if not any(path.endswith(url.removeprefix(table)) for path in by_name[url.rpartition("/")[2]])
        ]


def _added_paths(storage: Storage, url: str) -> list[str]:
    try:
        version, *lines = storage.read(url).splitlines()
        if version != b"v1":
            raise ValueError("its version is not v1")
        entries = [json.loads(line) for line in lines if line.strip()]
        return [f"/{unquote(entry['path'])}" for entry in entries if entry.get("action", "add") == "add"]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise HeadraceError(f"Cannot read {url}, the log of a Spark stream: {error}.") from None
