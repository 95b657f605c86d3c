"""Gives images their splits, from lists such as `train.txt` or else from their folders."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import pyarrow as pa

from headrace.convert.folder import Folder, grouped, key_of, split_kind, split_of
from headrace.errors import HeadraceError

# An image in several splits gets the last.
_PRECEDENCE = ("trainval", "train", "training", "test", "val", "valid", "validation")
_LIST = re.compile(rf"(?:autosplit_)?({'|'.join(_PRECEDENCE)})\.txt", re.I)


class Splits:
    """The images that each split is said to have. `images` has the key of every image that could be meant."""

    def __init__(self, folder: Folder, images: dict[str, str], annotated: Collection[str]) -> None:
        self._folder, self._annotated, self._images = folder, annotated, grouped(images.items())
        self._members: dict[str, set[str]] = defaultdict(set)
        self._absent_test = ""
        self._keys_by_tail = grouped((key, tail) for key in self._images for tail in tails(key))

    def add(self, split: str, images: Iterable[str]) -> None:
        self._members[split].update(images)

    def add_absent(self, split: str, message: str) -> None:
        """Raise, except for a test split, which data sets often name without giving it."""
        if split != "test":
            raise HeadraceError(message)
        self._absent_test = message

    def add_list(self, split: str, path: str) -> None:
        """Add the images that a file's lines name. A line may start in any folder, and may lack the suffix."""
        home = re.sub(r"(^|/)ImageSets(/.*)?$", "", posixpath.dirname(path), flags=re.I)
        missing, found = [], []
        for number, line in enumerate(self._folder.text(path).splitlines(), 1):
            if name := line.strip().replace("\\", "/"):
                where = f"Line {number} of {self._folder.url(path)} names {name[:200]}"
                images = self._named(name, home, where) or self._named(name.split()[0], home, where)
                found += images
                if not images and not name.startswith("#"):
                    missing.append(f"{where}, but there is no such image. Add it, or mend the list.")
        if missing and found:
            raise HeadraceError(missing[0])
        if missing:
            self.add_absent(split, missing[0])
        self.add(split, found)

    def add_usual_lists(self, task: str) -> None:
        """Add the lists in VOC's `ImageSets/<task>`, or else the outermost ones."""
        ranks = {}
        for path in self._folder.files:
            *folders, name = path.lower().split("/")
            if _LIST.fullmatch(name) and key_of(path[:-4]) not in self._images:
                if folders[-2:] == ["imagesets", task.lower()]:
                    ranks[path] = -1
                elif "imagesets" not in folders[:-1]:
                    ranks[path] = len(folders)
        for path, rank in ranks.items():
            if rank == min(ranks.values()):
                self.add_list(posixpath.basename(path)[:-4].lower().removeprefix("autosplit_"), path)

    def _named(self, name: str, home: str, where: str) -> list[str]:
        if exact := self._images.get(key_of(posixpath.normpath(posixpath.join(home, name)))):
            return exact
        for tail in tails(key_of(name)):
            keys = [key for key in self._keys_by_tail.get(tail, ()) if not _in_other_splits(key, name)]
            if len(keys) > 1:
                one, other = (self._images[key][0] for key in keys[:2])
                raise HeadraceError(f"{where}, which could be {one} or {other}. Give more of its path.")
            if keys:
                return self._images[keys[0]]
        return []

    def listed(self) -> dict[str, str]:
        """The split of each image that one names. A split with just the images of `train` holds nothing out."""
        splits: dict[str, str] = {}
        for split in _PRECEDENCE:
            if split == "train" or self._members.get(split) != self._members.get("train"):
                splits |= dict.fromkeys(self._members.get(split, ()), split)
        if self._absent_test and any(image not in splits for image in self._annotated):
            raise HeadraceError(self._absent_test)
        return splits

    def table(self, images: Sequence[str], **columns: pa.Array) -> pa.Table:
        """`path`, any `split`, and these columns. Raises if a split to learn from has no annotation."""
        listed, kinds = self.listed(), {split_kind(split) for split, members in self._members.items() if members}
        paths = [image.removeprefix(f"{self._folder.root}/") for image in images]
        by_folder = [None if split_kind(name := split_of(path)) in kinds else name for path in paths]
        splits = {image: listed.get(image, name) for image, name in zip(images, by_folder, strict=True)}
        annotated = {split for image, split in splits.items() if image in self._annotated}
        for image, split in splits.items():
            if split not in annotated and split_kind(split) in ("train", "val"):
                raise HeadraceError(
                    f"In {self._folder.root}, no image of the split {split}, such as {image}, has an annotation. Add "
                    "theirs or, if they show nothing, give one of them an annotation without objects."
                )
        if any(splits.values()):
            columns = {"split": [split or "other" for split in splits.values()]} | columns
        return pa.table({"path": [path.encode(errors="replace").decode() for path in paths]} | columns)


def tails(path: str) -> list[str]:
    """A path, and what is left as its leading folders are dropped one by one."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _in_other_splits(one: str, other: str) -> bool:
    return len({split_kind(split_of(path)) for path in (one, other)} - {None}) > 1
