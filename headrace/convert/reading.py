"""Chooses the reader for `pack.source`, and reads it."""

import posixpath
from dataclasses import replace

import pyarrow as pa

from headrace.config.command_settings import Pack
from headrace.config.mistakes import defaults
from headrace.convert.coco import is_coco, read_coco
from headrace.convert.coco_masks import with_masks
from headrace.convert.delimited import read_delimited
from headrace.convert.folders import read_folder
from headrace.convert.layouts import layout_of
from headrace.convert.masks import read_masks
from headrace.convert.records import read_records
from headrace.convert.source import Source, parse_json, read_text
from headrace.convert.voc import read_voc
from headrace.convert.yolo import read_yolo
from headrace.errors import HeadraceError, suggest
from headrace.lake.storage import Storage
from headrace.urls import redact_url, scheme

_FORMATS = {"csv": "csv", "tsv": "csv", "txt": "csv", "jsonl": "jsonl", "ndjson": "jsonl", "json": "json"}
_OF_MASKS = ("masks", "voc_masks")
_OF_FOLDERS = ("folder", "voc", "yolo", *_OF_MASKS)


def read_source(storage: Storage, url: str, config: Pack, image_column: str) -> Source:
    """Read `url` in the format that `pack.format` names or, with `auto`, that its name and content suggest."""
    if not storage.exists(url):
        raise HeadraceError(redact_url(f"pack.source={url} does not exist."))
    listed = sorted(storage.walk(url)) if storage.stat(url) is None else None
    kind: str | None = config.format
    if kind == "auto":
        kind = _FORMATS.get(url.rpartition(".")[2].lower()) if listed is None else _layout(url, listed, config)
    if kind is None or (listed is None) == (kind in _OF_FOLDERS):
        formats = "csv, jsonl, coco or coco_masks" if listed is None else ", ".join(_OF_FOLDERS)
        raise HeadraceError(f"Cannot tell what pack.source={url} is. Set pack.format to one of {formats}.")
    _refuse_idle_settings(config, kind)
    if kind == "folder":
        return read_folder(storage, url)
    if kind in _OF_MASKS:
        return read_masks(storage, url, listed or [], config, is_voc=kind == "voc_masks")
    if kind in _OF_FOLDERS:
        return (read_voc if kind == "voc" else read_yolo)(storage, url, listed or [], config.encoding)
    text = read_text(storage, url, config.encoding)
    if kind == "csv":
        table, lines, notes = read_delimited(text, redact_url(url), config)
        source = _with_images(table, [f"line {line}" for line in lines], storage, url, config, image_column)
        return replace(source, notes=notes)
    if kind == "coco_masks":
        document = parse_json(text, url)
        return with_masks(read_coco(storage, url, document, config.images), document, url)
    if kind == "coco" or (kind == "json" and _looks_like_one_object(text)):
        document = parse_json(text, url)
        if kind == "coco" or is_coco(document) or "\n" in text.strip():
            return read_coco(storage, url, document, config.images)
    return _with_images(*read_records(text, redact_url(url)), storage, url, config, image_column)


def _layout(url: str, listed: list[str], config: Pack) -> str:
    if config.masks:
        return "masks"
    coco_files = [path for path in listed if path.startswith("annotations/") and path.endswith(".json")]
    if coco_files and layout_of(listed) != "yolo":
        raise HeadraceError(
            f"pack.source={url} holds {coco_files[-1]}. Give such a file to pack its boxes or captions, or set "
            "pack.format=folder to take the folders as classes."
        )
    return layout_of(listed)


def _refuse_idle_settings(config: Pack, kind: str) -> None:
    idle = dict.fromkeys(("types", "delimiter", "quoting", "skip_lines") if kind != "csv" else (), "CSV")
    idle |= dict.fromkeys(("images", "encoding") if kind == "folder" else (), "CSV and JSON")
    idle |= {"images": "CSV, JSON and masks"} if kind in ("voc", "yolo") else {}
    idle |= {"masks": "folders of masks"} if kind not in _OF_MASKS else {}
    for name, formats in idle.items():
        if getattr(config, name) != defaults()["pack"][name]:
            raise HeadraceError(f"pack.{name} is for {formats}, which pack.source is not. Leave it out.")


def _looks_like_one_object(text: str) -> bool:
    """Tell one JSON object from JSON Lines, where a line that ends an object is followed by one that begins one."""
    head = "\n".join(map(str.strip, text[: 2**20].splitlines()))
    return text.lstrip().startswith("{") and "}\n{" not in head


def _with_images(
    table: pa.Table, locations: list[str], storage: Storage, url: str, config: Pack, column: str
) -> Source:
    """Make a `Source`, resolving the image paths in `column` (`data.columns.image`) if the table has it.

    The images will take the column's name, so the paths are kept as `<column>_path`. `locations` says where in the file
    each row is, for errors.
    """
    if column not in table.column_names:
        if config.images:
            raise HeadraceError(
                f"pack.images is set, but data.columns.image={column} is not a column. "
                + suggest(column, table.column_names)
            )
        return Source(table)
    if table[column].type != pa.string():
        raise HeadraceError(
            redact_url(f"In {url}, {column} holds {table[column].type}, not paths. See data.columns.image.")
        )
    if f"{column}_path" in table.column_names:
        raise HeadraceError(
            redact_url(f"In {url}, rename {column}_path: the paths in {column} are kept under that name.")
        )
    folder, images = config.images or url.rpartition("/")[0], []
    for location, path in zip(locations, table[column].to_pylist(), strict=True):
        path = path and path.strip().replace("\\", "/")
        image = path and (path if "://" in path else posixpath.join(folder, path))
        if image and (scheme(image) != scheme(folder) or not storage.exists(image)):
            raise HeadraceError(
                redact_url(f"In {url}, {location} names {path[:200]}, but there is no such file in {folder}. ")
                + "Name the images' folder with pack.images; nothing is downloaded from elsewhere."
            )
        images.append(image or None)
    return Source(table.rename_columns({column: f"{column}_path"}), images)
