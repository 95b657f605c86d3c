"""Asks a Delta table's log which files are live."""

import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from pipelines.core.errors import HeadraceError
from pipelines.lake.partitions import enclosing_partitions
from pipelines.lake.schema import plain_type
from pipelines.lake.storage import Stat, Storage, shown

LOG = "_delta_log"
_LOG_FILE = re.compile(r"(\d{20})\.(json|checkpoint\.[\w.-]*parquet)")
_HONOURED_FEATURES = {"deletionVectors", "columnMapping", "timestampNtz", "vacuumProtocolCheck"}


class Live(NamedTuple):
    rows: dict[str, int]  # each live file's place in `partitions`, by its path under the listed root
    partitions: dict[str, pa.Array]


def live_files(storage: Storage, root: str, found: dict[str, Stat], *, whole_folder: bool) -> Live | None:
    """None unless `root` is a Delta table or one of its partitions."""
    if inner := next((name for name in found if f"/{LOG}/" in name), None):
        raise HeadraceError(
            shown(f"{root} holds the Delta table {inner.partition('/' + LOG)[0]}. Point at one Delta table ")
            + "at a time, so that its log is honoured."
        )
    table, below = root, ""
    log = [name.removeprefix(f"{LOG}/") for name in found if name.startswith(f"{LOG}/")]
    if not log and (partitions := enclosing_partitions(root)):
        below = "/".join(partitions) + "/"
        table = root[: -len(below)]
        try:
            log = list(storage.walk(f"{table}/{LOG}"))
        except (FileNotFoundError, HeadraceError):  # access may be granted to the partition alone
            return None
    if not log:
        return None
    actions = _add_actions(storage, table, log)
    paths = [unquote(path) for path in actions["path"].to_pylist()]
    if outside := next((path for path in paths if ":/" in path or path.startswith("/")), None):
        raise HeadraceError(shown(f"The Delta table {table} is a shallow clone ({outside}); read its source."))
    rows = {path.removeprefix(below): row for row, path in enumerate(paths) if path.startswith(below)}
    if whole_folder and (missing := sorted(rows.keys() - found.keys())):
        raise HeadraceError(shown(f"The Delta table {table} lists {missing[0]}, which is missing."))
    columns = {name: actions[name] for name in actions.column_names if name.startswith("partition.")}
    return Live(
        rows,
        {
            name.removeprefix("partition."): values.cast(plain_type(values.type)).combine_chunks()
            for name, values in columns.items()
        },
    )


def _add_actions(storage: Storage, table: str, log: list[str]) -> pa.Table:
    """Replays a local copy of the log, so that `deltalake` needs no client or credentials of its own."""
    from deltalake import DeltaTable

    versions = {name: int(match[1]) for name in log if (match := _LOG_FILE.fullmatch(name))}
    # The checkpoint before the newest, since the newest may still be missing some of its parts.
    checkpoints = sorted({version for name, version in versions.items() if "checkpoint" in name})
    since = checkpoints[-2:][0] if checkpoints else 0
    with tempfile.TemporaryDirectory() as copy, ThreadPoolExecutor(storage.threads) as pool:
        (folder := Path(copy, LOG)).mkdir()
        names = [name for name, version in versions.items() if version >= since]
        list(pool.map(lambda name: (folder / name).write_bytes(storage.read(f"{table}/{LOG}/{name}")), names))
        try:
            delta = DeltaTable(copy)
            actions = pa.table(delta.get_add_actions(flatten=True))
        except Exception as error:
            raise HeadraceError(shown(f"Cannot read the log of the Delta table {table}: {error}")) from None
        unhonoured = sorted(set(delta.protocol().reader_features or ()) - _HONOURED_FEATURES)
        if delta.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
            unhonoured.append("column mapping")
    vectors = "deletion_vector.cardinality"
    if vectors in actions.column_names and any(actions[vectors].to_pylist()):
        unhonoured.append("deletion vectors")
    if unhonoured:
        raise HeadraceError(
            shown(f"The Delta table {table} uses {' and '.join(unhonoured)}, which Headrace cannot honour. ")
            + "Write a copy without that feature; for deletion vectors, REORG TABLE … APPLY (PURGE) is enough."
        )
    return actions
