"""Works out from an order what a number of steps has read: each source's share, and how full the sequences are."""

from typing import Any

from headrace.batching.split import Split


def of_sources(split: Split, steps: int) -> dict[str, dict[str, Any]]:
    """For each source, by name: its size and version, and the samples, share and epochs of the first `steps` steps."""
    by_source = dict(zip(split.sources, zip(*split.order.progress(steps), strict=True), strict=True))
    drawn = {name: sum(lane.drawn for lane in lanes) for name, lanes in by_source.items()}
    return {
        name: {
            "rows": split.index.sources[name].num_rows - len(split.index.sources[name].left_out.at(split.first_step)),
            "table_version": split.index.sources[name].table_version,
            "samples": drawn[name],
            "share": drawn[name] / max(1, sum(drawn.values())),
            "epochs": drawn[name] / sum(lane.epoch_samples for lane in lanes),
        }
        for name, lanes in by_source.items()
    }


def of_packing(split: Split) -> dict[str, Any]:
    """The tokens and sequences of one pass over every table, and the share of padding. Empty unless rows are packed."""
    if not (totals := split.order.packing_totals()):
        return {}
    return {
        "tokens": totals["tokens"],
        "sequences": totals["sequences"],
        "padding": 1 - totals["tokens"] / (totals["sequences"] * split.order.sequence_length),
        "sequences_dropped_at_tail": split.batcher.dropped_rows,
        "rows_too_long": totals["rows_too_long"],
    }


def packing_line(packing: dict[str, Any]) -> str:
    too_long = f", {packing['rows_too_long']:,} rows left out as too long" if packing["rows_too_long"] else ""
    return (
        f"Packing: {packing['tokens']:,} tokens in {packing['sequences']:,} sequences, {packing['padding']:.2%} "
        f"padding, {packing['sequences_dropped_at_tail']:,} sequences dropped at the tail of each epoch{too_long}."
    )


def source_line(name: str, source: dict[str, Any]) -> str:
    share, epochs, rows = source["share"], source["epochs"], source["rows"]
    return f"Source {name}: {share:.1%} of the samples, {epochs:,.2f} epochs of its {rows:,} rows."
