"""Works out from a plan what a number of steps has read: each source's share, and how full the sequences are."""

from typing import Any

from headrace.batching.split import Split
from headrace.order.by_length import Packed
from headrace.order.sources import Mixture


def of_sources(split: Split, steps: int) -> dict[str, dict[str, Any]]:
    """For each source, by name: its size and version, and the samples, share and epochs of the first `steps` steps."""
    plan = split.plan
    if not isinstance(plan, Mixture):
        return {}
    drawn = plan.interleave.counts_before(steps)
    return {
        name: {
            "rows": index.num_rows,
            "table_version": index.table_version,
            "samples": samples,
            "share": samples / max(1, sum(drawn)),
            "epochs": samples / own.num_samples,
        }
        for (name, index), own, samples in zip(split.index.sources.items(), plan.plans, drawn, strict=True)
    }


def of_packing(split: Split) -> dict[str, Any]:
    """The tokens and sequences of one pass over every table, and the share of padding. Empty unless rows are packed."""
    plans = split.plan.plans if isinstance(split.plan, Mixture) else [split.plan]
    if not (packed := [plan for plan in plans if isinstance(plan, Packed)]):
        return {}
    tokens, sequences = sum(int(plan.group_tokens.sum()) for plan in packed), sum(plan.num_samples for plan in packed)
    return {
        "tokens": tokens,
        "sequences": sequences,
        "padding": 1 - tokens / (sequences * split.plan.sequence_length),
        "sequences_dropped_at_tail": split.plan.dropped_rows,
        "rows_too_long": sum(plan.rows_too_long for plan in packed),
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
