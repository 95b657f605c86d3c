"""Finds a YOLO data set's own YAML, and reads from it the classes' names, the splits and the shape of key points."""

import posixpath
import re
import unicodedata
from itertools import pairwise
from typing import Any, NamedTuple

import yaml

from headrace.convert.folder import Folder, read_text, split_kind, split_of
from headrace.convert.split_lists import Splits, tails
from headrace.errors import HeadraceError
from headrace.lake.storage import Storage

YAML_SUFFIXES = (".yaml", ".yml")
_LISTS_OF_NAMES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_DESCRIBES_DATA = re.compile(r"""(^|[{,])[ \t]*["']?(names|nc|kpt_shape|train|val)["']?\s*:""", re.M)
_USUAL_NAME = re.compile(r"/data(set)?\.ya?ml$")
_NULLS = ("", "~", "null", "None", "true", "false")


class YoloConfig(NamedTuple):
    url: str
    base: str  # `path`, from which the splits' places start
    names: dict[int, str]
    key_points: tuple[int, ...]  # their number, and the numbers in each; empty without any
    splits: list[tuple[str, str]]  # a split, and a folder or list of its images


def read_config(storage: Storage, url: str, encoding: str) -> YoloConfig | None:
    """Return None for a YAML file that does not describe a data set, such as a model's or a run's."""
    try:
        document = yaml.load(read_text(storage, url, encoding), yaml.BaseLoader)  # `no` is a name
        if not isinstance(document, dict) or "backbone" in document:
            return None
        splits = [(split, place) for key, split in _SPLIT_KEYS.items() for place in _places(document.get(key))]
        has_splits = "train" in dict(splits) and document.keys() & {"nc", "val"}
        if not (has_splits or document.keys() & {"names", "kpt_shape"}):
            return None
        base = next(iter(_places(document.get("path"))), "")
        return YoloConfig(url, base, _names(document), _key_points(document), splits)
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise HeadraceError(f"Cannot read {url}: {error}") from None


def _places(value: Any) -> list[str]:
    places = value if isinstance(value, list) else [value]
    return [place.replace("\\", "/") for place in places if isinstance(place, str) and place not in _NULLS]


def _names(document: dict[str, Any]) -> dict[int, str]:
    given = document.get("names") or []
    pairs = list(given.items() if isinstance(given, dict) else enumerate(given))
    if isinstance(given, str) or not all(str(key).isdecimal() and isinstance(name, str) for key, name in pairs):
        raise ValueError("`names` must be a list, or lines such as `0: cat`, with a space after the colon.")
    if pairs and document.get("nc", "") not in ("", str(len(pairs))):
        raise ValueError(f"it has {len(pairs)} `names`, but `nc` is {document['nc']}. Mend one.")
    return {int(number): name for number, name in pairs}


def _key_points(document: dict[str, Any]) -> tuple[int, ...]:
    if (shape := document.get("kpt_shape", "")) in _NULLS:
        return ()
    if not (isinstance(shape, list) and shape[1:] in (["2"], ["3"]) and str(shape[0]).isdecimal()):
        raise ValueError("`kpt_shape` must be [the number of key points, 2 or 3].")
    return tuple(map(int, shape))


def folder_of(storage: Storage, config: YoloConfig) -> str:
    """The data set of a YAML file that is `pack.source`: the folder that its splits share, or `path`, or its own."""
    home = config.url.rpartition("/")[0]
    base = _joined(home, config.base)
    base = base if storage.exists(base) else home
    tops = set()
    for _, place in config.splits:
        # Roboflow writes ../train/images for a folder beside the YAML.
        if there := [own for own in (place.removeprefix("../"), place) if storage.exists(_joined(base, own))]:
            tops.add(_joined(base, _above_images(there[0])))
    return tops.pop() if len(tops) == 1 and config.names else base


def _joined(folder: str, path: str) -> str:
    protocol, separator, start = folder.rpartition("://")
    return protocol + separator + posixpath.normpath(posixpath.join(start, path))


def _above_images(place: str) -> str:
    """`x` for `x/images/train`, `x/train/images` or `x/train`. Any other place, such as a list, gives `.`."""
    place = posixpath.normpath(place)
    top = re.sub(r"(^|/)images(/[^/]+)?$", "", place)
    if split_kind(posixpath.basename(top)):
        top = posixpath.dirname(top)
    return top if top != place and not place.lower().endswith(".txt") else "."


def configs_in(folder: Folder) -> list[YoloConfig]:
    """The YAML files that describe a data set. Raises if they differ, since any could be a leftover."""
    paths = [path for path in folder.ending_in(*YAML_SUFFIXES) if _DESCRIBES_DATA.search(folder.head(path))]
    configs = [config for path in paths if (config := read_config(folder.storage, folder.url(path), folder.encoding))]
    configs.sort(key=lambda config: not _USUAL_NAME.search(config.url))
    for first, other in pairwise(configs):
        if (other.names, other.key_points, other.splits) != (first.names, first.key_points, first.splits):
            raise HeadraceError(
                f"{first.url} and {other.url} describe different data sets. Give the right one as pack.source."
            )
    return configs


def lists_of_names(folder: Folder) -> list[str]:
    named = [path for path in folder.files if posixpath.basename(path).lower() in _LISTS_OF_NAMES]
    return [path for path in named if not folder.holds_objects(path)]  # an image may be called `classes`


def class_names(folder: Folder, config: YoloConfig, *, is_chosen: bool) -> dict[int, str]:
    """From the YAML, or from a list with a line for each. Without either, it is empty.

    A YAML with splits, with the usual name, or that the user chose, is the data set's own. Otherwise all must agree.
    """
    found = {config.url: config.names} if config.names else {}
    if found and (is_chosen or config.splits or _USUAL_NAME.search(config.url)):
        return config.names
    for path in lists_of_names(folder):
        found[folder.url(path)] = dict(enumerate(map(str.strip, folder.text(path).strip().splitlines())))
    longest = max(found, key=lambda url: len(found[url]), default="")  # labelImg's list grows as classes are met
    for url, names in found.items():
        if not names.items() <= found[longest].items():
            raise HeadraceError(f"{url} and {longest} name the classes differently. Move the wrong one away.")
    return found.get(longest, {})


def add_splits(splits: Splits, folder: Folder, images: list[str], config: YoloConfig) -> None:
    """Add the folders and lists that the YAML names."""
    files = {unicodedata.normalize("NFC", path): path for path in [*images, *folder.ending_in(".txt")]}
    for split, place in config.splits:
        for path in _meanings(folder, config, place):
            if path in files and path.lower().endswith(".txt"):
                splits.add_list(split, files[path])
                break
            inside = [own for name, own in files.items() if path == "." or f"{name}/".startswith(f"{path}/")]
            if inside := [own for own in inside if not own.lower().endswith(".txt")]:
                splits.add(split, inside)
                break
        else:
            splits.add_absent(
                split,
                f"{config.url} has `{split}: {place}`, but {folder.root} has no such folder of images or list. Mend "
                "it. If the images lie elsewhere, name their folder in its `path`, and give the YAML as pack.source.",
            )


def _meanings(folder: Folder, config: YoloConfig, place: str) -> list[str]:
    """The paths in the folder that a place could stand for, the likeliest first.

    It is often written for another machine or working folder, so its leading folders may go, but not a split's.
    """
    url = posixpath.dirname(config.url)
    home = url.removeprefix(folder.root).lstrip("/") if f"{url}/".startswith(f"{folder.root}/") else ""
    whole = posixpath.normpath(posixpath.join(config.base, place))
    ends = [end for end in tails(whole) if split_of(f"{end}/") or not split_of(f"{place}/")]
    paths = [posixpath.join(home, whole.removeprefix(f"{folder.root}/")), posixpath.join(home, place)]
    paths += [posixpath.join(start, end) for end in ends for start in (home, "")]
    return [unicodedata.normalize("NFC", posixpath.normpath(path)) for path in dict.fromkeys(paths)]
