"""Times three shuffled epochs of a click log through the loader, against three of pyarrow's plain, unshuffled scans.

Each is timed in a new process, from its first read to its last batch.
"""

import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.commands import answer, ask, parser_with_inputs

_FILES, _FILE_ROWS, _GROUP_ROWS, _BATCH_SIZE, _EPOCHS = 8, 500_000, 100_000, 8192, 3
_SPANS = {"three epochs": slice(None), "first epoch": slice(1), "later epochs": slice(1, None)}
_FLOATS = [f"count_{n}" for n in range(13)]


def logarithms(batch):
    return batch | {name: np.log1p(batch[name]) for name in _FLOATS}


# The patterns of the columns that are read, and Headrace's other settings.
CASES = {
    "13 floats and 26 integers": (["count_*", "id_*"], []),
    "with log1p of the floats": (["count_*", "id_*"], [f"batch_steps=[{{_target_: {__spec__.name}.logarithms}}]"]),
    "with nulls in 13 integers, masked": (["count_*", "id_1?", "gaps_*", "id_2[0-2]"], ["data.nulls=mask"]),
    "with 4 lists, as offsets": (["count_*", "id_*", "seen_*"], ["data.lists=offsets"]),
}


def write_table(folder):
    """Every row is drawn anew. Counts and ids have long tails, and the ids have from 10 to 10 million values."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(_FILES):
        rng = np.random.default_rng(number)

        def long_tailed(count, values, rng=rng):
            return (values ** rng.random(count)).astype(np.int64)

        columns = {name: long_tailed(_FILE_ROWS, 10_000).astype(np.float32) for name in _FLOATS}
        columns |= {f"id_{n}": long_tailed(_FILE_ROWS, 10 ** (1 + n % 7)) for n in range(26)}
        columns |= {f"gaps_{n}": pa.array(columns[f"id_{n}"], mask=rng.random(_FILE_ROWS) < 0.2) for n in range(13)}
        for n in range(4):
            offsets = np.cumsum([0, *rng.integers(0, 10, _FILE_ROWS)])
            columns[f"seen_{n}"] = pa.ListArray.from_arrays(offsets, long_tailed(offsets[-1], 10**5))
        pq.write_table(pa.table(columns), folder / f"{number}.parquet", row_group_size=_GROUP_ROWS)
    (folder / "_SUCCESS").touch()


def rows_per_second(reader, case, table):
    import headrace

    patterns, settings = CASES[case]
    settings = [f"data.path={table}", "task=raw", f"loader.batch_size={_BATCH_SIZE}", *settings]
    pipe = headrace.load(*settings, data={"keep": patterns})
    loader = pipe.loader() if reader == "loader" else None
    rows, seconds = [], []
    for _ in range(_EPOCHS):
        began = time.perf_counter()
        rows.append(sum(len(batch["valid"]) for batch in loader) if loader else scan(table, list(pipe.split.keep)))
        seconds.append(time.perf_counter() - began)
    return {name: sum(rows[epochs]) / sum(seconds[epochs]) for name, epochs in _SPANS.items()}


def scan(table, columns):
    files = map(pq.ParquetFile, sorted(Path(table).glob("*.parquet")))
    return sum(len(batch) for file in files for batch in file.iter_batches(_BATCH_SIZE, columns=columns))


def main():
    parser = parser_with_inputs(__doc__, photos=False)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not ((table := Path(args.scratch) / "clicks") / "_SUCCESS").exists():
        write_table(table)
    print(f"| columns | pyarrow, rows/s | the loader, rows/s | {' | '.join(f'ratio, {name}' for name in _SPANS)} |")
    print("|---" * (3 + len(_SPANS)) + "|")
    for case in CASES:
        runs = {"pyarrow": [], "loader": []}
        for _ in range(args.rounds):
            for reader, own in runs.items():
                own.append(ask(__spec__.name, "time", reader, case, str(table)))
        rates = [[run["three epochs"] / 1e6 for run in own] for own in runs.values()]
        cells = [f"{median(own):.1f}M ({min(own):.1f}–{max(own):.1f})" for own in rates]
        for span in _SPANS:
            theirs, ours = (median(run[span] for run in own) for own in runs.values())
            cells.append(f"{ours / theirs:.2f}")
        print(f"| {case} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    answer(rows_per_second(*sys.argv[2:])) if sys.argv[1:2] == ["time"] else main()
