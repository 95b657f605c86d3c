"""The interface that a task implements to turn rows into batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from headrace.config.pipeline_settings import PipelineSettings
from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.lake.labels import Label
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.order.draws import Keys
from headrace.samples.functions import SampleFunctions
from headrace.samples.rows import Rows

IGNORED = -100  # a label that no loss counts, as in Torch and transformers
_MOST_SPREAD_GROUPS = 64

Batch = dict[str, np.ndarray]  # arrays by name; the first axis runs over the samples


def widened(batch: Batch, narrow: Iterable[str]) -> Batch:
    """The batch with the arrays named in `narrow` cast to int64, as its user gets it. See `Samples.narrow`."""
    wide = {name: batch[name].astype(np.int64, copy=False) for name in narrow}
    return batch | wide if wide else batch


class Cost(NamedTuple):
    """A rough guess at what one sample costs. It sizes tickets and buffers, so it affects only speed."""

    seconds: float  # to make it
    bytes: int  # of its arrays; 0 if unknown


class Normalization(NamedTuple):
    """How the loader turns an array of uint8 images into floats. `mean` and `std` are on the scale 0..1."""

    mean: Sequence[float]
    std: Sequence[float]
    is_asked_for: bool = False  # whether the user's own list of transforms ends with it


class Made(NamedTuple):
    """The result of `Samples.make`: the samples as arrays, and which rows could not become one.

    A row's *place* is its offset in the `Rows` that were given, and so in the arrays. `a | b` merges two results for
    the same rows, such as their images and their labels.
    """

    arrays: Batch  # each has an entry for every row, in order; a bad row's entry may hold anything
    bad: dict[int, str]  # the reason why each bad row is bad, by its place, such as {3: "it has no label"}

    def __or__(self, other: "Made") -> "Made":
        return Made(self.arrays | other.arrays, self.bad | other.bad)


class Runs(NamedTuple):
    """Runs of tokens to copy from rows into a ticket's sequences. All are int64."""

    places: np.ndarray  # of the run's row
    starts: np.ndarray  # in the row
    counts: np.ndarray
    targets: np.ndarray  # in the sequences, laid end to end

    def take(self, chosen: np.ndarray) -> "Runs":
        return Runs(*(values[chosen] for values in self))

    def reasons(self, by_place: Mapping[int, str]) -> dict[int, str]:
        """Given why each of some rows is bad, returns that for each of their runs."""
        if not by_place:
            return {}
        return {run: by_place[place] for run, place in enumerate(self.places.tolist()) if place in by_place}

    def expanded(self) -> tuple[np.ndarray, np.ndarray]:
        """For each token of the runs: its offset in its run, and its target."""
        offsets = np.arange(self.counts.sum()) - np.repeat(np.cumsum(self.counts) - self.counts, self.counts)
        return offsets, np.repeat(self.targets, self.counts) + offsets


class RowFailure(Exception):
    """A transform failed on the row at `place`. Unlike a bad row, this always stops the run.

    `setting` names what failed, such as `augment`, and is the subject of the message.
    """

    def __init__(self, place: int, setting: str, reason: str) -> None:
        super().__init__(reason)
        self.place, self.setting = place, setting

    def __reduce__(self) -> tuple[Any, ...]:
        return RowFailure, (self.place, self.setting, str(self))

    def located(self, index: Index, row_ids: np.ndarray | None = None) -> HeadraceError:
        """The error to show, which names the row's file. Without `row_ids`, the place is taken to be a row id."""
        file, row = index.locate(int(self.place if row_ids is None else row_ids[self.place]))
        return HeadraceError(f"{self.setting} failed on row {row} of {file}: {self}.")


@dataclass(frozen=True, kw_only=True)
class SplitTable:
    """The rows of one split, as a field is shown them when it is opened."""

    index: Index  # the split's files and rows; `index.schema` has the types of the columns that are read
    storage: Storage
    classes: list[Label]  # for each class number, its label as this split stores it; empty if no label is read
    source: Index | None = None  # if `index` is that of a snapshot, the index of the table that it was made from
    image_size: tuple[int, int] | None = None  # of a bucket, if the field is opened for one that has its own

    def type_of(self, column: str) -> pa.DataType:
        return self.index.schema.field(column).type

    def source_field(self, column: str) -> pa.Field:
        """A column as the user's table has it, before any snapshot."""
        return (self.source or self.index).schema.field(column)

    def read_in_order(self, count: int) -> Iterator[tuple[int, Rows]]:
        """Yields the split's rows in table order, as pairs of the first row id and at most `count` rows.

        Row groups are read one at a time, on demand, so a task can look at the first few rows to check their format.
        """
        index, reader = self.index, Source(self.index, self.storage)
        for group in range(index.groups.num_rows):
            table = reader.read_stored(group)
            for start in range(0, table.num_rows, count):
                first, piece = index.first_row_id(group) + start, table.slice(start, count)
                if index.is_prepared:
                    (piece,) = index.prepare.probe(index, [(first + np.arange(piece.num_rows), piece)])
                yield first, Rows.of(piece)

    def read_spread(self, column: str, count: int) -> Iterator[Rows]:
        """Yields about `count` rows from all over the split, or all if there are no more. They have only one column."""
        reader = Source(self.index.only([column]), self.storage)
        groups = np.arange(self.index.groups.num_rows)
        if self.index.num_rows > count:
            groups = np.unique(np.linspace(0, groups[-1], min(count // 8, _MOST_SPREAD_GROUPS), dtype=np.int64))
        stride = -(-int(self.index.column("rows")[groups].sum()) // count)
        yield from map(Rows.of, reader.read_some(dict.fromkeys(groups.tolist(), slice(None, None, stride))))


class OwnClasses(NamedTuple):
    """The classes of one field."""

    labels: list[Label]
    stored: list[Label]  # as in `SplitTable.classes`


@dataclass(frozen=True, kw_only=True)
class Context(SplitTable):
    """What a `Samples` is told about its split when it is built."""

    settings: PipelineSettings
    training: "Samples | None"  # the training split's task when the validation split's is built, and otherwise None
    field_classes: Mapping[str, OwnClasses] = field(default_factory=dict)  # of the fields that have their own

    @property
    def table(self) -> SplitTable:
        """The split without the settings."""
        return SplitTable(**{own.name: getattr(self, own.name) for own in fields(SplitTable)})


class Maker:
    """Turns rows into arrays. This is what a whole task, a `Samples`, and one field of it have in common.

    The three `static` methods are needed only to store something other than the source's columns in a snapshot.
    """

    # Its arrays, each with the value that pads it and that it holds where the batch's `valid` is false.
    padding: Mapping[str, Any] = {}
    # Those that are padded to the batch's longest sample.
    ragged: tuple[str, ...] = ()
    # Those that hold a list for each sample, which `collate` lays end to end. It adds `NAME_offsets` for each.
    joined: tuple[str, ...] = ()
    # The arrays that hold a count for each sample, which training adds up and reports.
    counters: tuple[str, ...] = ()
    # The arrays that are made in a small integer type, to be cheap to move, and are delivered as int64.
    narrow: tuple[str, ...] = ()
    # False if the values of the role `label` are numbers to predict, and no classes.
    labels_are_classes = True
    # True if `label` may hold a flag for each class, so that the task itself judges a −1 in it.
    labels_may_be_flags = False
    # Whether each window is to be sorted, so that batches hold rows of like `lengths`.
    is_bucketed = False
    # Whether a sample is a sequence of tokens that `pack` takes from several rows, and if so, whether no row is cut.
    packs_rows = False
    keeps_rows_whole = False
    # Whether `lengths` and `pack` take what `tokenise` returns as well as stored rows. Row stores then hold that.
    tokenises = False
    # Whether `tokenise` is so cheap that its result is not worth keeping on disk.
    reads_stored_ids = False
    # Whether threads may run it: it draws from no global generator. If not, it runs in processes, and those
    # generators are seeded for each call of `collate`.
    is_thread_safe = False
    cost = Cost(seconds=2e-6, bytes=0)
    # A guess at the share of `make`'s time that holds the GIL. Threads are used only if it is low.
    gil_share = 1.0
    # Bytes for each row in which `make` may leave itself hints for the next epoch. They start as zeros, and last while
    # the row stays cached. Only the local engine's row store offers them, so they must affect nothing but speed.
    hint_bytes = 0

    def __init_subclass__(cls) -> None:
        """Code that a subclass overrides is unknown, so it inherits no promise about it. It may state its own."""
        parent = next(base for base in cls.__mro__[1:] if issubclass(base, Maker))
        if any(getattr(cls, name) is not getattr(parent, name) for name in ("make", "collate", "lengths", "pack")):
            for promise in ("is_thread_safe", "declares_inputs", "can_predict"):
                if promise not in vars(cls) and hasattr(cls, promise):
                    setattr(cls, promise, False)
        if "tokenises" not in vars(cls) and (cls.lengths is not parent.lengths or cls.pack is not parent.pack):
            cls.tokenises = False

    def tokenise(self, rows: Rows) -> pa.Table:
        """The rows with the columns of `headrace.samples.tokenised`, whole, whatever `text.max_length` is."""
        raise NotImplementedError

    def lengths(self, rows: Rows) -> np.ndarray:
        """The number of tokens in each row, for a task that packs or buckets them. It is cached under `recipe`."""
        raise NotImplementedError

    def make(self, rows: Rows, keys: Keys) -> Made:
        """Makes a sample of each row, and reports the rows that cannot become one.

        `keys` has a uint64 for each row, from which all of its random draws must come; see `headrace.order.draws`. A
        sample may depend on its row and its key, and on nothing else: the rows of one call may be several batches, or a
        single row.

        Bad rows count towards `data.max_bad_rows`. In training they are replaced by other rows, and in validation they
        become padding.
        """
        return Made({}, {})

    def pack(self, rows: Rows, runs: Runs, arrays: Batch) -> dict[int, str]:
        """Writes runs of tokens into flat int32 arrays, if it `packs_rows`. Returns why each bad run is bad, by run."""
        raise NotImplementedError

    def collate(self, batch: Batch) -> Batch:
        """Finishes one rank's batch of one step, after bad rows have been replaced and the tail has been padded."""
        return batch

    def recipe(self) -> dict[str, Any]:
        """Its own settings that change batches, by name. A resume with other values is refused."""
        return {}

    def static(self, rows: Rows) -> Made:
        """Applies the static transforms to some rows, for a snapshot.

        It returns Arrow arrays, to store in place of the columns of their names. Other columns are stored as they are.
        """
        return Made({}, {})

    def static_recipe(self) -> dict[str, Any]:
        """All that `static` depends on besides the rows. A change in it gives a new snapshot.

        An override should raise `HeadraceError` if its transforms are random.
        """
        return {}

    def static_bytes(self) -> float | None:
        """A guess at the size of one row in the snapshot, or None if it is about the same as in the source."""
        return None

    def facts(self) -> dict[str, Any]:
        """Plain values that the model half needs, such as the image size. `model.pt` records them."""
        return {}

    def normalizations(self) -> dict[str, Normalization]:
        """Its arrays of images, each with the normalisation that the loader gives it."""
        facts = self.facts()
        names = facts.get("views", ["image"]) if "mean" in facts else ()
        return {name: Normalization(facts["mean"], facts["std"]) for name in names}


class Samples(Maker):
    """The data half of a task. Subclass it, and name it in `task.samples._target_`.

    A subclass sets `roles` and `padding`, and overrides `make`. Headrace adds `row_id`, `valid` and the columns of
    `data.keep` to every batch.

    One instance is built for each split, from a `Context` and the other keys of `task.samples`. It is pickled to the
    processes that build batches.
    """

    # The keys of `data.columns` that the task reads. If `label` is one, its values become `Context.classes`.
    roles: tuple[str, ...] = ()
    # Further keys that it reads if they are set.
    optional_roles: tuple[str, ...] = ()
    # The fields that it is made of, by name. See `FieldSamples`.
    fields: Mapping[str, Any] = {}
    # Whether it reads no columns but those of its roles, and no settings but those of its fields.
    declares_inputs = False
    # Whether its model takes nothing but the images and texts that `headrace predict` makes.
    can_predict = False
    # Whether it gives a bad row a sample all the same, and so takes care of those in `Rows.bad` itself.
    marks_bad_rows = False
    vocabulary: Any = None  # of its tokens
    functions: SampleFunctions | None = None  # of the user's, if the task takes them in place of `map` and `collate`

    def __init__(self, context: Context) -> None:
        self.columns = context.settings.data.columns

    def names_files(self, index: Index) -> bool:
        """A guess at whether its fields' cells in a split are paths. It affects only speed."""
        return any(cells.names_files(index) for field in self.fields.values() for cells in field.file_cells)

    def named_paths(self, rows: Rows) -> list[Any]:
        """The paths that `make` will fetch for these rows: the `FileCells.named_paths` of each column."""
        return [cells.named_paths(rows) for field in self.fields.values() for cells in field.file_cells]

    def of_source(self, key: str) -> "Samples":
        """The task that reads one of `data.sources`, if this one stands for those of several."""
        return self

    @classmethod
    def columns_read(cls, named: Mapping[str, str]) -> dict[str, str | None]:
        """The column of each role that the task reads, given `data.columns`. None is a mistake of the user's."""
        return {role: named.get(role) for role in (*cls.roles, *named.keys() & set(cls.optional_roles))}

    @classmethod
    def columns_if_present(cls, named: Mapping[str, str]) -> tuple[str, ...]:
        """Further columns to read if the table has them, given `data.columns`. `Context.index.schema` tells which."""
        return ()
