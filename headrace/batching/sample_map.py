"""Runs the user's `map` on each sample, and `collate` on each rank's batch."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image

from headrace.batching.collation import Uneven, collated, is_array, keys_of
from headrace.batching.padding import grown
from headrace.batching.values import updated
from headrace.errors import HeadraceError
from headrace.order.draws import Keys, derive
from headrace.samples.base import Batch, Made, RowFailure, Samples, widened
from headrace.samples.functions import FAILURES, SampleFunctions, described, why_bad
from headrace.samples.global_random import generators_restored, seed_generators, seeded, seeded_libraries
from headrace.samples.held_generators import HeldGenerators
from headrace.samples.kept_columns import KeptColumns
from headrace.samples.results import Results, parts
from headrace.samples.rows import Rows

SAMPLES = "\0samples"  # the array in which the samples' dicts wait to be collated

Sample = Mapping[str, Any]


class BadRowInCollate(HeadraceError):
    """`collate` has met a cell that it cannot decode, or has raised `BadRow`."""


@dataclass(frozen=True)
class SampleMap:
    """Turns what a task has made, and the kept columns, into a dict for each sample, and those into a batch."""

    functions: SampleFunctions
    task: Samples
    kept: KeptColumns
    added: tuple[str, ...]  # the arrays that Headrace adds to the batch afterwards
    tries_collate: bool = False  # whether each sample is first collated alone
    of_steps: HeldGenerators = field(default_factory=HeldGenerators)
    of_collate: HeldGenerators = field(default_factory=HeldGenerators)

    @property
    def keeps_values(self) -> bool:
        """Whether the batch's values are to reach the user just as `collate` made them."""
        return self.functions.collate is not None and not self.functions.in_numpy

    def careful(self) -> "SampleMap":
        """A slower copy, which also finds the rows that are bad only in `collate`."""
        return replace(self, tries_collate=self.functions.collate is not None)

    def __call__(self, made: Made, rows: Rows | None, keys: Keys) -> Made:
        """The result has one array, `SAMPLES`. Rows that the task has found bad are passed over."""
        given = rows.samples if rows else None
        cells = self.kept.cells(rows, in_numpy=self.functions.in_numpy) if rows and given is None else {}
        samples, bad, results = np.full(len(keys), None), dict(made.bad), Results()
        # The fields have drawn from the keys themselves, perhaps through the same global generators.
        seeds = (keys if self.functions.in_numpy else derive(keys, "map")).tolist()
        with generators_restored(), self.of_steps.restored():
            for count, place in enumerate(place for place in range(len(keys)) if place not in made.bad):
                seed_generators(seeds[place])
                of_task = self._alone(made.arrays, place)
                try:
                    kept = {name: own[place] for name, own in cells.items()} if given is None else given[place]
                    sample = kept | of_task
                    if self.tries_collate:
                        self._try_collate(self._first_mapped(copy.deepcopy(sample), seeds[place]), seeds[place])
                        seed_generators(seeds[place])
                    is_first = not count or not self.of_steps.is_searched
                    result = (self._first_mapped if is_first else self._mapped)(sample, seeds[place])
                    samples[place] = results.kept(result) if self.functions.steps else result
                except FAILURES as error:
                    if (reason := why_bad(error)) is None:
                        raise RowFailure(place, self.functions.setting, described(error)) from error
                    bad[place] = reason
        return Made({SAMPLES: samples}, bad)

    def _alone(self, arrays: Batch, place: int) -> dict[str, Any]:
        """One sample of the task's, as if it had no neighbours to be padded to."""
        if not arrays:
            return {}
        one = {name: array[place : place + 1] for name, array in arrays.items()}
        one = widened(self.task.collate(one | {"valid": np.ones(1, bool)}), self.task.narrow)
        joined, left_out = self.task.joined, {"valid", *(f"{name}_offsets" for name in self.task.joined)}
        return {name: array if name in joined else array[0] for name, array in one.items() if name not in left_out}

    def _first_mapped(self, sample: Sample, seed: int) -> Sample:
        """Runs the function again if a generator was not seeded: one that it keeps, or of a library that it imports."""
        libraries, untouched, held = seeded_libraries(), copy.deepcopy(sample), self.of_steps
        result = self._mapped(sample, seed)
        if is_new := not held.is_searched:
            held.search([step.function for step in self.functions.steps])
        if seeded_libraries() == libraries and not (is_new and held):
            return result
        seed_generators(seed)
        return self._mapped(untouched, seed)

    def _mapped(self, sample: Sample, seed: int) -> Sample:
        steps = self.functions.steps
        rng = np.random.default_rng(seed) if any("rng" in step.parameters for step in steps) else None
        self.of_steps.seed(seed)
        for step in steps:
            sample = step(sample, rng=rng)
            if not isinstance(sample, Mapping):
                raise TypeError(f"it returned {type(sample).__name__}, not the sample's dict")
        for part in parts(sample) if steps and not self.functions.collate else ():
            if isinstance(part, Image.Image):
                part.load()  # or a damaged file would show only once the batch is pickled
        return sample

    def _try_collate(self, sample: Sample, seed: int) -> None:
        """Raises only if the row is bad. A `collate` may well fail otherwise on a single sample."""
        try:
            self._collated([sample], seed)
        except FAILURES as error:
            if why_bad(error) is not None:
                raise

    def _collated(self, samples: Sequence[Sample], seed: int) -> Any:
        collate, held = self.functions.collate, self.of_collate
        samples = list(map(copy.copy, samples))  # one may stand in for several rows, and `collate` may take it apart
        if not collate:
            return self._as_torch_would(samples)
        return held.run(collate.function, lambda own: collate(own, rng=np.random.default_rng(seed)), samples, seed)

    def culprit(self, samples: Sequence[Sample], failure: RowFailure, seed: int) -> int | None:
        """The place of the first sample that fails alone as its batch did, unless all do."""
        places = []
        for place, sample in enumerate(samples):
            with seeded(seed), suppress(HeadraceError):
                try:
                    self.collate([sample], seed)
                except RowFailure as error:
                    if type(error.__cause__) is type(failure.__cause__):
                        places.append(place)
        return places[0] if 0 < len(places) < len(samples) else None

    def collate(self, samples: Sequence[Sample], seed: int) -> Any:
        """Makes a batch of some samples. A failure is a `RowFailure` at the first."""
        collate, setting = self.functions.collate, self.functions.collate_setting
        try:
            batch = self._collated(samples, seed)
        except Uneven as error:
            raise RowFailure(0, setting, f"{error}. Make them alike in `map`, or give a `collate`") from None
        except FAILURES as error:
            raise RowFailure(0, setting, described(error)) from error
        if not isinstance(batch, Mapping):
            raise HeadraceError(f"{setting} returned {type(batch).__name__}. Have it return a dict of those values.")
        if not self.functions.in_numpy and (taken := [name for name in self.added if name in batch]):
            maker = setting if collate else self.functions.setting
            raise HeadraceError(f"{maker} gives `{taken[0]}`, but a batch has a {taken[0]} of its own. Rename yours.")
        self._check_normalization(batch)
        return batch

    def _as_torch_would(self, samples: list[Sample]) -> Any:
        """Unlike Torch, it pads the task's arrays as the task does, and leaves each row of a column of lists whole."""
        batch, padding, has_padded = dict[str, Any](), self.task.padding, False
        for name in keys_of(samples, "the dict"):
            values = [sample[name] for sample in samples]
            if name in self.task.joined and all(isinstance(own, np.ndarray) and own.ndim for own in values):
                batch |= {name: np.concatenate(values), f"{name}_offsets": np.cumsum([0, *map(len, values)])}
                continue
            if name in self.task.ragged and _differ_in_length(values):
                shape = np.max([own.shape for own in values], axis=0).tolist()
                values, has_padded = [grown(own, shape, name, padding) for own in values], True
            are_rows = name in self.kept.list_names and all(own is None or _is_plain_list(own) for own in values)
            batch[name] = values if are_rows else collated(values, str(name))
        if has_padded and all(isinstance(batch.get(name), np.ndarray) for name in padding):
            batch = self.task.collate(batch | {"valid": np.ones(len(samples), bool)})  # which may pad on the left
            del batch["valid"]
        return updated(samples[0], batch)

    def _check_normalization(self, batch: Mapping[str, Any]) -> None:
        """The loader normalises images last. If a list of transforms asks for that, they must get there unchanged."""
        for name, normalization in self.task.normalizations().items():
            if normalization.is_asked_for and (self.keeps_values or not are_pixels(batch.get(name))):
                taker = "collate" if self.keeps_values else self.functions.setting
                raise HeadraceError(
                    f"The transforms of `{name}` end by making floats, but {taker} gets the image before that, as "
                    f"uint8 H×W×3, and does not pass it on so. Move those last steps into {taker}."
                )


def are_pixels(value: Any) -> bool:
    """Whether an entry of a batch holds images, or clips of them, as a field makes them."""
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim in (4, 5) and value.shape[-1] == 3


def _differ_in_length(values: list[Any]) -> bool:
    are_alike = all(isinstance(own, np.ndarray) and own.shape[1:] == values[0].shape[1:] for own in values)
    return are_alike and len({own.shape[:1] for own in values}) > 1


def _is_plain_list(value: Any) -> bool:
    return isinstance(value, list) and not any(map(is_array, value))
