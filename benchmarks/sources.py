"""Times the first batch of a mixture of 100 sources, and of 1,000.

python -m benchmarks.sources

Each source is a table of its own. A time is the wall time from `headrace.load` to the loader's first batch, in a new
process that has done its imports. It is taken with an empty cache, and again with the cache that this left.
"""

import shutil
import sys
import time
from contextlib import closing
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from benchmarks.commands import answer, ask, parser_with_inputs

_COUNTS, _ROWS, _VOCABULARY = (100, 1000), 200, 50_000
_TASKS = {
    "ids": ["task=clm", "data.columns.text=ids", "text.max_length=256", f"text.eos_id={_VOCABULARY}"],
    "text": ["task=clm", "data.columns.text=text", "text.max_length=256"],
    "raw": ["task=raw", "data.keep=[number]"],
}
_FORMS = ("file", "overrides")  # in which the sources are given


def write_tables(folder):
    random, words = np.random.default_rng(0), np.array(__doc__.split())
    for number in range(max(_COUNTS)):
        lengths = random.integers(5, 60, _ROWS)
        columns = {
            "ids": pa.array([random.integers(_VOCABULARY, size=length) for length in lengths], pa.list_(pa.int32())),
            "text": [" ".join(random.choice(words, length)) for length in lengths],
            "number": np.arange(_ROWS),
        }
        (table := folder / "tables" / f"s{number}").mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), table / "0.parquet")
    for count in _COUNTS:
        config = {"defaults": ["config", "_self_"], "data": {"sources": sources(folder, count)}}
        (folder / f"mix{count}.yaml").write_text(yaml.safe_dump(config, sort_keys=False))


def sources(folder, count):
    return {f"s{n}": {"path": str(folder / "tables" / f"s{n}"), "weight": 1 + n % 7} for n in range(count)}


def first_batch(folder, task, form, count, tokenizer):
    import headrace
    import headrace.loader.loader  # imports Torch

    overrides = [*_TASKS[task], "loader.batch_size=256", f"cache.dir={folder}/cache"]
    if task == "text":
        from transformers import AutoTokenizer

        AutoTokenizer.from_pretrained(tokenizer)  # its imports take seconds
        overrides.append(f"text.tokenizer={tokenizer}")
    config = {"config_dir": folder, "config_name": f"mix{count}"} if form == "file" else {}
    if form == "overrides":
        each = sources(Path(folder), int(count)).items()
        overrides += [f"data.sources.{name}.{key}={value}" for name, own in each for key, value in own.items()]
    began = time.perf_counter()
    with closing(headrace.load(*overrides, **config).loader()) as loader:
        next(iter(loader))
        return time.perf_counter() - began


def main():
    parser = parser_with_inputs(__doc__, photos=False)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokenizer", default="distilbert/distilgpt2")
    parser.add_argument("--tasks", nargs="+", choices=_TASKS, default=list(_TASKS))
    parser.add_argument("--forms", nargs="+", choices=_FORMS, default=list(_FORMS))
    args = parser.parse_args()
    if not ((folder := Path(args.scratch) / "sources") / f"mix{max(_COUNTS)}.yaml").exists():
        write_tables(folder)
    print("| table | sources given as | cache | 100 sources, s | 1,000 sources, s | ratio |\n" + "|---" * 6 + "|")
    for task, form in product(args.tasks, args.forms):
        seconds = {(cache, count): [] for count in _COUNTS for cache in ("cold", "warm")}
        for (cache, count), own in list(seconds.items()) * args.rounds:
            if cache == "cold":
                shutil.rmtree(folder / "cache", ignore_errors=True)
            own.append(ask(__spec__.name, "time", str(folder), task, form, str(count), args.tokenizer)["seconds"])
        for cache in ("cold", "warm"):
            few, many = (median(seconds[cache, count]) for count in _COUNTS)
            print(f"| {task} | {form} | {cache} | {few:.2f} | {many:.2f} | {many / few:.1f} |", flush=True)


if __name__ == "__main__":
    answer({"seconds": first_batch(*sys.argv[2:])}) if sys.argv[1:2] == ["time"] else main()
