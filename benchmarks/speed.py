"""Runs Headrace and its peers in turn on the same data, transforms and cores, and writes a table and a chart."""

import json
import shutil
import statistics
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path

from benchmarks import environments, report
from benchmarks.commands import Failure, ask, parser_with_inputs
from benchmarks.loaders import LOADERS, MAIN_WORKLOADS
from benchmarks.s3 import credentials, serve, upload
from benchmarks.tables import prepare
from benchmarks.workloads import FORMATS, WORKLOADS, default_case

_RIVALS = 2
# Batch size, model, S3, two classes, ranks: beside the plain case, each value of the grid once.
_SELECTION = {
    "random": [(16, False, False, True, 1), (128, False, True, False, 1), (64, False, False, False, 2)],
    "cifar10": [(64, True, False, False, 1)],
}


def variants(workload, *, grid):
    """The whole grid is for the paper's workloads, which are the normalised ones."""
    if not (grid and workload.normalised):
        return [(workload.batch_size, False, workload.is_far, False, 1), *_SELECTION.get(workload.name, [])]
    either = (False, True)
    return list(product((16, 64, 128), either, either, either[: 1 + bool(workload.two_classes)], (1, 2)))


def measure(name, case, scratch, server=None):
    """A loader's result, with the time that its copy of the table took. That copy is kept.

    With an S3 server, the loader reads the table, or its copy, from there.
    """
    loader, conversion = LOADERS[name], {}
    case = replace(case, overrides=(*case.overrides, *loader.overrides))
    with tempfile.TemporaryDirectory(dir=scratch) as cache:
        options = {"python": environments.python(name), "env": loader.env | {"XDG_CACHE_HOME": cache}}
        if loader.copy:
            folder = scratch / "copies" / f"{case.name}-{loader.copy}"
            case, note = replace(case, copy=str(folder)), folder.with_suffix(".json")
            if not note.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir(parents=True)
                made = ask("benchmarks.measure", "convert", loader.module, case.as_json(), **options)
                note.write_text(json.dumps(made))
            conversion = json.loads(note.read_text())
        if server:
            case = replace(case, table=upload(server, case.table), copy=case.copy and upload(server, case.copy))
            options["env"] |= credentials(server.far_url if case.workload.is_far else server.direct_url)
        return conversion | ask("benchmarks.measure", "time", loader.module, case.as_json(), **options)


def compare(case, names, rounds, scratch, server):
    """Yields results. Rounds after the first leave out the peers but the fastest few and the tuned DataLoader."""
    rates = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            try:
                result = measure(name, case, scratch, server)
                rates[name].append(result["samples_per_second"])
            except (Failure, OSError) as error:
                print(error, file=sys.stderr)
                result = {"failure": str(error).strip().splitlines()[-1][:200]}
            title = f"{case}, S3" if server else str(case)
            yield {"case": title, "loader": name, "batch_size": case.batch_size} | result
        peers = sorted(
            (n for n in names if rates[n] and LOADERS[n].is_peer), key=lambda n: -statistics.median(rates[n])
        )
        names = [n for n in names if rates[n] and (not LOADERS[n].is_peer or n in ("tuned", *peers[:_RIVALS]))]


def arguments():
    parser = parser_with_inputs(__doc__)
    parser.add_argument("--cifar", help="a folder of CIFAR-10's images, by class; without it, cifar10 is left out")
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=list(WORKLOADS))
    parser.add_argument("--loaders", nargs="+", default=list(LOADERS), choices=list(LOADERS))
    parser.add_argument("--grid", action="store_true", help="every variant of random, cifar10 and coco")
    parser.add_argument("--rounds", type=int, help="by default 3 for the main workloads and the formats, else 1")
    parser.add_argument("--seconds", type=float, default=8, help="for which each run is timed")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    return parser.parse_args()


def main():
    args, results, server = arguments(), [], None
    with ExitStack() as cleanup:
        for workload in (WORKLOADS[name] for name in args.workloads if name != "cifar10" or args.cifar):
            table = prepare(workload, args.cifar if workload.name == "cifar10" else args.photos, args.scratch)
            names = [name for name in args.loaders if workload.name in (LOADERS[name].workloads or WORKLOADS)]
            rounds = args.rounds or (3 if workload.name in (*MAIN_WORKLOADS, *FORMATS) else 1)
            for batch_size, model, remote, two_classes, ranks in variants(workload, grid=args.grid):
                case = default_case(workload.name, table, args.seconds)
                case = replace(case, batch_size=batch_size, model=model, ranks=ranks)
                case = replace(case, classes=workload.two_classes if two_classes else ())
                if remote:
                    server = server or cleanup.enter_context(serve())
                for result in compare(case, names, rounds, args.scratch, server if remote else None):
                    print(json.dumps(result), file=sys.stderr, flush=True)
                    results.append(result)
                    report.save_results(results, args.out)
    report.write(args.out)


if __name__ == "__main__":
    main()
