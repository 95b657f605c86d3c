"""Turns the results of `speed` into tables and a chart.

python -m benchmarks.report FOLDER
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.loaders import LOADERS, MAIN_WORKLOADS

_HEADINGS = ["loader", "samples/s", "range", "× fastest peer", "conversion", "first batch", "peak memory"]
_FIRST_EPOCH_HEADINGS = ["first epoch, samples/s", "range", "× fastest peer"]


def save_results(results, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps({"version": 1, "results": results}, indent=1))


def _middle(runs, figure):
    return median(run[figure] for run in runs)


def _by_case(results):
    """Each case's runs by loader, the fastest first."""
    cases = defaultdict(lambda: defaultdict(list))
    for result in results:
        if "failure" not in result:
            cases[result["case"]][result["loader"]].append(result)
    slowness = lambda pair: -_middle(pair[1], "samples_per_second")  # noqa: E731
    return {case: dict(sorted(loaders.items(), key=slowness)) for case, loaders in cases.items()}


def _rate_cells(rates, best):
    spread = f"{min(rates):,.0f}–{max(rates):,.0f}" if len(rates) > 1 else ""
    return [f"{median(rates):,.0f}", spread, f"{median(rates) / best:.2f}" if best else ""]


def table(case, loaders):
    best = next((_middle(runs, "samples_per_second") for name, runs in loaders.items() if LOADERS[name].is_peer), None)
    shows_iterations = case.startswith("catalogue")
    first_epochs = {name: [run.get("first_epoch_per_second", 0) for run in runs] for name, runs in loaders.items()}
    best_first = max((median(own) for name, own in first_epochs.items() if LOADERS[name].is_peer), default=0)
    headings = list(_HEADINGS)
    if shows_iterations:
        headings.append("1,000 iterations")
    if best_first:
        headings += _FIRST_EPOCH_HEADINGS
    rows = [headings, ["---"] * len(headings)]
    for name, runs in loaders.items():
        rates, conversion = [run["samples_per_second"] for run in runs], runs[0].get("conversion_seconds")
        cells = [
            LOADERS[name].title,
            *_rate_cells(rates, best),
            "" if conversion is None else f"{conversion:.0f} s",
            f"{_middle(runs, 'first_batch_seconds'):.1f} s",
            f"{_middle(runs, 'peak_bytes') / 2**30:.1f} GiB",
        ]
        if shows_iterations:
            cells.append(f"{1000 * runs[0]['batch_size'] / median(rates):.0f} s")
        if best_first:
            cells += _rate_cells(first_epochs[name], best_first)
        rows.append(cells)
    return f"## {case}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows) + _loader_ratios(loaders)


def _loader_ratios(loaders):
    """The loader's speed against the most that its code can do, and its start and memory against the DataLoader's."""
    if not {"loader", "bare", "tuned"} <= loaders.keys():
        return ""

    def ratio(other, figure):
        return f"{_middle(loaders['loader'], figure) / _middle(loaders[other], figure):.2f}×"

    return (
        f"\nThe loader runs at {ratio('bare', 'samples_per_second')} of its code in bare processes. Against the tuned "
        f"DataLoader, it takes {ratio('tuned', 'first_batch_seconds')} the time to its first batch, and "
        f"{ratio('tuned', 'peak_bytes')} the memory.\n"
    )


def chart(cases, path):
    """A row of panels for each main workload; for each case, if none of those was run."""
    from matplotlib.figure import Figure

    cases = {case: runs for case, runs in cases.items() if case.startswith(MAIN_WORKLOADS)} or cases
    panels = {
        "samples/s": lambda runs: _middle(runs, "samples_per_second"),
        "conversion, s": lambda runs: runs[0].get("conversion_seconds", 0),
        "first batch, s": lambda runs: _middle(runs, "first_batch_seconds"),
        "peak memory, GiB": lambda runs: _middle(runs, "peak_bytes") / 2**30,
    }
    heights = [len(loaders) + 3 for loaders in cases.values()]
    figure = Figure(figsize=(11, 0.5 + 0.19 * sum(heights)), layout="constrained")
    ratios = {"width_ratios": [3, 1, 1, 1], "height_ratios": heights}
    for row, (case, loaders) in zip(
        figure.subplots(len(cases), 4, sharey="row", squeeze=False, **ratios), cases.items(), strict=True
    ):
        titles = [LOADERS[name].title for name in loaders]
        colours = ["silver" if LOADERS[name].is_peer else "tab:blue" for name in loaders]
        for axes, (label, figure_of) in zip(row, panels.items(), strict=True):
            bars = axes.barh(titles, list(map(figure_of, loaders.values())), color=colours)
            axes.bar_label(bars, fmt=lambda n: f" {n:,.{int(n < 10)}f}" if n else "", fontsize=7)
            axes.margins(x=0.15)
            axes.set_xlim(0, None if any(bars.datavalues) else 1)
            axes.set_title(f"{case}: {label}" if axes is row[0] else label, loc="left", fontsize=10)
            axes.xaxis.set_major_formatter("{x:,.7g}")
            axes.tick_params(labelsize=8)
            axes.spines[["top", "right"]].set_visible(False)
        row[0].invert_yaxis()
    figure.savefig(path, dpi=90)


def write(folder):
    results = json.loads((folder / "results.json").read_text())["results"]
    cases, failures = _by_case(results), [result for result in results if "failure" in result]
    parts = [table(case, loaders) for case, loaders in cases.items()]
    parts += [f"{LOADERS[r['loader']].title} failed on {r['case']}: {r['failure']}\n" for r in failures]
    (folder / "table.md").write_text("\n".join(parts))
    if cases:
        chart(cases, folder / "chart.png")
    print(*parts, f"Saved table.md, chart.png and results.json in {folder}", sep="\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
