"""One phase of a timeline."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from headrace.lake.index import Index
from headrace.order.base import Progress


@dataclass(frozen=True)
class Phase:
    """Steps that have the same settings and read the same rows. It holds all that is needed to find their batches.

    A change in the middle of an epoch makes two: the rest of that epoch, and then the whole epochs.
    """

    rows: Index  # which also says from which step on any of them are left out
    first_step: int = 0
    first_epoch: int = 0
    # Where each of `data.sources`, or the lone table "", stands at the first step, lane by lane. Empty: at a start.
    starts: Mapping[str, list[Progress]] = field(default_factory=dict)
    _: KW_ONLY
    share_left: float = 1  # of its first epoch. If that has begun, the phase ends with it
    recipe: Mapping[str, Any] = field(default_factory=dict)  # the entries that are not as the run began
    changes: tuple[str, ...] = ()  # what is new at its first step, in words
    is_accepted: bool = False  # whether a resume made those changes, and not a plan
    buckets: Mapping[str, str] = field(default_factory=dict)  # see `Opened.bucket_digests`
    # Its sizes, so that steps can be counted without building its order:
    epoch_steps: int = 0
    batch_size: int = 0  # the mean, if buckets have their own
    sample_tokens: int = 0  # 0 unless rows are packed
    samples_before: int = 0
    tokens_before: int = 0

    @property
    def is_rest(self) -> bool:
        return self.share_left < 1

    def totals_before(self, step: int) -> tuple[int, int]:
        """The samples and the tokens of all steps before one of its own."""
        samples = (step - self.first_step) * self.batch_size
        return self.samples_before + samples, self.tokens_before + samples * self.sample_tokens
