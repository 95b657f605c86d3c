"""Compares the `auto` pool size, ticket size and read-ahead with fixed settings, on the three main workloads.

python -m benchmarks.autos --photos DIR
"""

from dataclasses import replace
from statistics import median

from benchmarks.commands import parser_with_inputs
from benchmarks.loaders import ON_DISK
from benchmarks.loaders.headrace import pipeline
from benchmarks.speed import measure
from benchmarks.tables import prepare
from benchmarks.workloads import CORES, WORKLOADS, default_case
from headrace.batching import ticket_size


def fixed_settings(case):
    """One setting at a time, on either side of what `auto` takes."""
    pipe = pipeline(case)
    steps = ticket_size.steps(pipe.split, pipe.settings.loader, world_size=1, actors=CORES, room=2**60)
    values = {"actors": (max(1, CORES // 2), CORES * 3 // 2), "ticket_steps": (max(1, steps // 2), 2 * steps)}
    return [f"loader.{name}={value}" for name, own in (values | {"read_ahead": (0, 2)}).items() for value in own]


def main():
    parser = parser_with_inputs(__doc__)
    parser.add_argument("--workloads", nargs="+", default=ON_DISK, choices=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8)
    args = parser.parse_args()
    for name in args.workloads:
        case = default_case(name, prepare(WORKLOADS[name], args.photos, args.scratch), args.seconds)

        def rate(*overrides, case=case):
            return round(measure("headrace", replace(case, overrides=overrides), args.scratch)["samples_per_second"])

        tried = {setting: rate(setting) for setting in fixed_settings(case)}
        print(name, tried, flush=True)
        best = max(tried, key=tried.get)  # measured again, since the best of noisy runs is partly luck
        auto, fixed = zip(*[(rate(), rate(best)) for _ in range(args.rounds)], strict=True)
        print(f"{name}: auto {auto}, {best} {fixed}: {median(auto) / median(fixed):.2f}×", flush=True)


if __name__ == "__main__":
    main()
