"""Makes a row of each sample in WebDataset's shards, and a column of each kind of file in a sample."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any

import pyarrow as pa

from headrace.convert.folder import IMAGE_SUFFIXES, split_kind
from headrace.convert.media_folders import MEDIA
from headrace.convert.records import UNFIT, widened
from headrace.convert.rows import Chunk, Rows, batched
from headrace.convert.shards import Sample, samples_in
from headrace.errors import HeadraceError, first_line
from headrace.lake.partitions import typed
from headrace.lake.storage import Storage

_CHUNK_ROWS, _CHUNK_BYTES = 2000, 4 * 2**20
_MOST_DOTTED = 10_000  # sets of suffixes that are looked into
_MOST_COLUMNS = 256  # of a sample's files, and within its JSON
_KINDS = dict.fromkeys((suffix[1:] for suffix in IMAGE_SUFFIXES), "image")
_KINDS |= {suffix[1:]: name for name, medium in MEDIA.items() for suffix in medium.suffixes}
_KINDS |= {"cls": "label", "txt": "text", "text": "text", "transcript": "text", "json": "json"}
_READ_KINDS = ("label", "json")  # whose values decide their column's type
_OWN_COLUMNS = ("key", "shard", "split")


def _kind(suffix: str) -> str:
    """What a file holds. An unknown suffix, such as `npy`, is a kind of its own."""
    last = suffix.rpartition(".")[2]
    return _KINDS.get(last, last)


def _usual_column(suffix: str) -> str:
    """`left` for `left.jpg`, and `image` for `jpg`."""
    return suffix.rpartition(".")[0].replace(".", "_") or _kind(suffix)


class _Survey:
    """What a first pass through the shards finds: the suffixes, and the types of their values."""

    def __init__(self, encoding: str) -> None:
        self._encoding, self.count = encoding, 0
        self.suffixes: dict[str, int] = defaultdict(int)  # with the number of samples that have each
        self._together: set[frozenset[str]] = set()  # pairs of suffixes of one usual column, which a sample has both
        self._dotted: dict[tuple[str, ...], str] = {}  # a sample's suffixes, if each has a dot, and where it is
        self._text_labels = False
        self._structs: dict[str, pa.DataType | None] = defaultdict(pa.null)  # None if no struct fits all its values

    def look_at(self, url: str, samples: Sequence[Sample]) -> None:
        self.count += len(samples)
        for suffixes, key in {tuple(sample.parts): sample.key for sample in samples}.items():
            if all("." in suffix for suffix in suffixes) and len(self._dotted) < _MOST_DOTTED:
                self._dotted.setdefault(suffixes, f"In {url}, {key}.{suffixes[0]}")
            alike = (pair for pair in combinations(suffixes, 2) if _usual_column(pair[0]) == _usual_column(pair[1]))
            self._together.update(map(frozenset, alike))
        for suffix in dict.fromkeys(suffix for sample in samples for suffix in sample.parts):
            self.suffixes[suffix] += sum(suffix in sample.parts for sample in samples)
            if _kind(suffix) == "label":
                labels = list(filter(None, self._decoded(url, samples, [suffix], _label)))
                self._text_labels |= not pa.types.is_integer(typed(labels).type)
            elif _kind(suffix) == "json":
                values = self._decoded(url, samples, [suffix], json.loads)
                self._structs[suffix] = _struct_with(self._structs[suffix], values)
        if len(self.suffixes) > _MOST_COLUMNS:
            raise HeadraceError(
                f"The files in {url} have over {_MOST_COLUMNS} suffixes, such as .{list(self.suffixes)[-1]}, and each "
                "would be a column. If the samples' own names have dots, set pack.key_ends=last_dot."
            )

    def refuse_dotted_keys(self) -> None:
        """Raises if a sample seems to have a dot in its key: all its suffixes have one, and most samples lack them."""
        for suffixes, where in self._dotted.items():
            if all(2 * self.suffixes[suffix] <= self.count for suffix in suffixes):
                raise HeadraceError(
                    f"{where} would go to a column `{_usual_column(suffixes[0])}`, since a sample's name ends "
                    "at its first dot. If that dot is part of the name, set pack.key_ends=last_dot, or else first_dot."
                )

    def columns(self) -> dict[str, list[str]]:
        """The suffixes of each column. `jpg` and `png` share one, unless a sample has both."""
        usual: dict[str, list[str]] = defaultdict(list)
        for suffix in self.suffixes:
            usual[_usual_column(suffix)].append(suffix)
        columns: dict[str, list[str]] = {}
        for name, own in usual.items():
            kinds = set(map(_kind, own))
            can_share = len(kinds) == 1 and not any(pair <= set(own) for pair in self._together)
            for column, suffixes in ({name: own} if can_share else {s.replace(".", "_"): [s] for s in own}).items():
                while column in columns or column in _OWN_COLUMNS:
                    column += "_"
                columns[column] = suffixes
        return columns

    def struct_of(self, suffixes: Sequence[str]) -> pa.DataType | None:
        """The type of a column of JSON, or None if it must stay text."""
        kind = self._structs[suffixes[0]] if len(suffixes) == 1 else None
        return None if kind is None or "struct<>" in str(kind) else kind  # parquet has no empty struct

    def column(self, url: str, samples: Sequence[Sample], suffixes: Sequence[str]) -> pa.Array:
        kind = _kind(suffixes[0])
        if kind == "label":
            labels = pa.array(self._decoded(url, samples, suffixes, _label), pa.string())
            return labels if self._text_labels else labels.cast(pa.int64())
        if kind == "json" and (struct := self.struct_of(suffixes)) is not None:
            try:
                return pa.array(self._decoded(url, samples, suffixes, json.loads), struct)
            except UNFIT as error:  # such as a huge integer, where a later shard has fractions
                raise HeadraceError(f"In {url}, a .{suffixes[0]} does not fit a parquet column: {error}") from None
        if kind in ("text", "json"):
            return pa.array(self._decoded(url, samples, suffixes, str), pa.string())
        return pa.array([_part(sample, suffixes) for sample in samples], pa.large_binary())

    def _decoded(
        self, url: str, samples: Sequence[Sample], suffixes: Sequence[str], parse: Callable[[str], Any]
    ) -> list[Any]:
        values = []
        for sample in samples:
            try:
                content = _part(sample, suffixes)
                values.append(None if content is None else parse(content.decode(self._encoding)))
            except (ValueError, LookupError, RecursionError) as error:
                way_out = "Mend it" if isinstance(error, json.JSONDecodeError) else "See pack.encoding"
                problem = f"{sample.key}.{suffixes[0]} cannot be read: {first_line(error)}"
                raise HeadraceError(f"In {url}, {problem}. {way_out}.") from None
        return values


def _label(text: str) -> str | None:
    return text.strip() or None


def _part(sample: Sample, suffixes: Sequence[str]) -> bytes | None:
    return next((sample.parts[suffix] for suffix in suffixes if suffix in sample.parts), None)


def _struct_with(kind: pa.DataType | None, values: list[Any]) -> pa.DataType | None:
    """The type that holds those of `kind` and these values too, or None if there is none of a sensible width."""
    try:
        wider = None if kind is None else widened(kind, values).type
    except UNFIT:
        return None
    return None if wider is None or _width(wider) > _MOST_COLUMNS else wider


def _width(kind: pa.DataType) -> int:
    return sum(_width(kind.field(number).type) for number in range(kind.num_fields)) or 1


def _split_of(name: str) -> str:
    """The last word of a shard's path that names a split, as in `train/0.tar` or `photos-validation-07.tar`."""
    return next(filter(split_kind, reversed(re.findall(r"[a-z]+", name.lower()))), "other")


def read_webdataset(storage: Storage, urls: Sequence[str], encoding: str, key_ends: str) -> Rows:
    """Returns the samples in their order. Each shard is read twice, since the last may add a column or widen a type."""

    def chunks_of(url: str, is_wanted: Callable[[str], bool]) -> Iterator[list[Sample]]:
        found = samples_in(storage, url, key_ends, is_wanted)
        sized = ((None, own, sum(map(len, own.parts.values()))) for own in found)
        return (samples for _, samples in batched(sized, most_rows=_CHUNK_ROWS, most_size=_CHUNK_BYTES))

    survey = _Survey(encoding)
    for url in urls:
        for samples in chunks_of(url, lambda suffix: _kind(suffix) in _READ_KINDS):
            survey.look_at(url, samples)
    if not survey.count:
        raise HeadraceError("pack.source has no samples: its shards hold no file with a name such as 0001.jpg.")
    if key_ends == "auto":
        survey.refuse_dotted_keys()
    columns, start = survey.columns(), len(posixpath.commonprefix(list(urls)).rpartition("/")[0]) + 1
    names = {url: url[start:].encode(errors="replace").decode() for url in urls}
    has_splits = len(set(map(_split_of, names.values()))) > 1

    def chunks() -> Iterator[Chunk]:
        for url, name in names.items():
            of_shard = {"shard": name} | ({"split": _split_of(name)} if has_splits else {})
            for samples in chunks_of(url, lambda suffix: True):
                table = {column: survey.column(url, samples, suffixes) for column, suffixes in columns.items()}
                table["key"] = pa.array([sample.key for sample in samples])
                yield Chunk(pa.table(table | {key: [value] * len(samples) for key, value in of_shard.items()}))

    notes = []
    for column, suffixes in columns.items():
        if lacking := survey.count - sum(survey.suffixes[suffix] for suffix in suffixes):
            notes.append(f"{lacking:,} of {survey.count:,} samples have no .{suffixes[0]}, so their {column} is null.")
        if _kind(suffixes[0]) == "json" and survey.struct_of(suffixes) is None:
            notes.append(f"The values of .{suffixes[0]} fit no one struct, so {column} holds their text.")
    return Rows(chunks(), notes, annotations=urls)
