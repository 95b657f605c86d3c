"""Chooses the reader for `pack.source`, and reads it."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import pyarrow as pa

from headrace.config.command_settings import Pack
from headrace.config.shipped import defaults
from headrace.convert.class_folders import read_image_folders
from headrace.convert.coco import is_coco, read_coco
from headrace.convert.delimited import read_delimited
from headrace.convert.folder import Folder
from headrace.convert.layouts import layout_of
from headrace.convert.lines import Lines, open_on_disk, parse_json
from headrace.convert.masks import read_masks
from headrace.convert.media_folders import MEDIA, medium_of, read_media_folder
from headrace.convert.records import read_records
from headrace.convert.rows import Chunk, Rows, left_out
from headrace.convert.shards import SHARD_SUFFIXES, expanded, has_range
from headrace.convert.voc import read_voc
from headrace.convert.webdataset import read_webdataset
from headrace.convert.yolo import read_yolo
from headrace.convert.yolo_config import YAML_SUFFIXES, folder_of, read_config
from headrace.errors import HeadraceError, suggest
from headrace.lake.storage import Storage
from headrace.urls import scheme

_FORMATS = {"csv": "csv", "tsv": "csv", "txt": "csv", "jsonl": "jsonl", "ndjson": "jsonl", "json": "json"}
_FORMATS |= {"yaml": "yolo", "yml": "yolo"}
_OF_MASKS = ("masks", "voc_masks")
_OF_FOLDERS = ("folder", "voc", "yolo", *_OF_MASKS, *MEDIA)


@contextmanager
def open_rows(storage: Storage, url: str, config: Pack, image_column: str) -> Iterator[Rows]:
    """Open `url` in the format that `pack.format` names or, with `auto`, that its name and content suggest."""
    if has_range(url) and config.format in ("auto", "webdataset"):
        yield _read_shards(storage, expanded(url), config)
        return
    if not storage.exists(url):
        raise HeadraceError(f"pack.source={url} does not exist.")
    kind = _FORMATS.get(url.rpartition(".")[2].lower()) if config.format == "auto" else config.format
    if storage.stat(url) is None:
        yield _read_folder(Folder(storage, url, config.encoding), config)
    elif kind == "webdataset" or (config.format == "auto" and url.lower().endswith(SHARD_SUFFIXES)):
        yield _read_shards(storage, [url], config)
    elif kind == "yolo" and url.lower().endswith(YAML_SUFFIXES):
        _refuse_idle_settings(config, kind)
        if not (own := read_config(storage, url, config.encoding)):
            raise HeadraceError(f"pack.source={url} has no `names`, nor `train` and `val`, as YOLO's YAML has.")
        yield read_yolo(Folder(storage, folder_of(storage, own), config.encoding), own)
    elif kind and kind not in _OF_FOLDERS:
        _refuse_idle_settings(config, kind)
        with storage.call(url, partial(open_on_disk, scheme(url))) as file:
            lines = Lines(file, url, config.encoding)  # its file closes with it, so it is held until the end
            yield _read_file(storage, lines, kind, config, image_column)
    else:
        raise HeadraceError(
            f"Cannot tell what pack.source={url} is. Set pack.format to one of csv, jsonl, coco, coco_masks or "
            "webdataset."
        )


def _read_shards(storage: Storage, urls: list[str], config: Pack) -> Rows:
    _refuse_idle_settings(config, "webdataset")
    return read_webdataset(storage, urls, config.encoding, config.key_ends)


def _format_of(folder: Folder) -> str:
    """Shards beside other files are taken for the data, unless they are fewer, like an archive that was unpacked."""
    medium = medium_of(folder)
    others = folder.ending_in(*MEDIA[medium].suffixes) if medium else folder.images
    return "webdataset" if len(folder.ending_in(*SHARD_SUFFIXES)) > len(others) else medium or layout_of(folder)


def _read_folder(folder: Folder, config: Pack) -> Rows:
    kind: str = config.format
    if kind == "auto":
        kind = "masks" if config.masks else _format_of(folder)
    if kind == "webdataset":
        if not (shards := folder.ending_in(*SHARD_SUFFIXES)):
            raise HeadraceError(f"pack.source={folder.root} holds no shards: no {', '.join(SHARD_SUFFIXES)}.")
        rows = _read_shards(folder.storage, list(map(folder.url, shards)), config)
        others = left_out(folder.sizes.keys() - shards, "file(s) that are hidden or not shards")
        return rows._replace(notes=[*others, *rows.notes])
    if kind not in _OF_FOLDERS:
        raise HeadraceError(
            f"pack.source={folder.root} is a folder. Set pack.format to one of {', '.join(_OF_FOLDERS)}, webdataset."
        )
    _refuse_idle_settings(config, kind)
    if kind in MEDIA:
        return read_media_folder(folder, kind, is_chosen=config.format == kind)
    folder.refuse_unreadable_images()
    if kind == "folder":
        return read_image_folders(folder, is_chosen=config.format == "folder")
    if kind in _OF_MASKS:
        return read_masks(folder, config, is_voc=kind == "voc_masks")
    return read_voc(folder) if kind == "voc" else read_yolo(folder)


def _read_file(storage: Storage, lines: Lines, kind: str, config: Pack, image_column: str) -> Rows:
    head = lines.read(2**20).lstrip() if kind == "json" else ""
    is_one_object = head.startswith("{") and not re.search(r"\}\s*\n\s*\{", head)  # as JSON Lines would have
    if is_one_object or kind in ("coco", "coco_masks"):
        document = parse_json(text := lines.read(), lines.url)
        if kind != "json" or is_coco(document) or "\n" in text.strip():
            return read_coco(storage, lines.url, document, config.images, with_masks=kind == "coco_masks")
    chunks, notes = read_delimited(lines, config) if kind == "csv" else (read_records(lines), [])
    with_images = (_with_images(*chunk, storage, lines.url, config, image_column) for chunk in chunks)
    return Rows(with_images, notes, images_folder=config.images or lines.url.rpartition("/")[0])


def _refuse_idle_settings(config: Pack, kind: str) -> None:
    idle = dict.fromkeys(("types", "delimiter", "quoting", "skip_lines") if kind != "csv" else (), "CSV")
    idle |= dict.fromkeys(("images", "encoding") if kind in ("folder", *MEDIA) else (), "CSV and JSON")
    idle |= {"images": "CSV, JSON and masks"} if kind in ("voc", "yolo", "webdataset") else {}
    idle |= {"masks": "folders of masks"} if kind not in _OF_MASKS else {}
    idle |= {"key_ends": "WebDataset"} if kind != "webdataset" else {}
    for name, formats in idle.items():
        if getattr(config, name) != defaults()["pack"][name]:
            raise HeadraceError(f"pack.{name} is for {formats}, which pack.source is not. Leave it out.")


def _with_images(table: pa.Table, locations: list[str], storage: Storage, url: str, config: Pack, column: str) -> Chunk:
    """Make a `Chunk`, resolving the image paths in `column` (`data.columns.image`) if the table has it.

    The images will take the column's name, so the paths are kept as `<column>_path`. `locations` says where in the file
    each row is, for errors.
    """
    if column not in table.column_names:
        if config.images:
            hint = suggest(column, table.column_names)
            raise HeadraceError(f"pack.images is set, but data.columns.image={column} is not a column. {hint}")
        return Chunk(table)
    if table[column].type != pa.string():
        raise HeadraceError(
            f"In {url}, {column} holds {table[column].type}, not paths. To store it as it is, set "
            "data.columns.image=none. Lists of paths can then be loaded, with their folder as data.image_root."
        )
    if f"{column}_path" in table.column_names:
        raise HeadraceError(f"In {url}, rename {column}_path: the paths in {column} are kept under that name.")
    folder, images = config.images or url.rpartition("/")[0], []
    for location, path in zip(locations, table[column].to_pylist(), strict=True):
        path = path and path.strip().replace("\\", "/")
        image = path and (path if "://" in path else posixpath.join(folder, path))
        if image and (scheme(image) != scheme(folder) or not storage.exists(image)):
            raise HeadraceError(
                f"In {url}, {location} names {path[:200]}, but there is no such file in {folder}. "
                "Name the images' folder with pack.images; nothing is downloaded from elsewhere."
            )
        images.append(image or None)
    return Chunk(table.rename_columns({column: f"{column}_path"}), images)
