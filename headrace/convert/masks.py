"""Reads a folder of images beside a folder of their masks, Pascal VOC's among them. Masks are stored as they are."""

import json
import posixpath
import re
from collections.abc import Sequence

import pyarrow as pa

from headrace.config.command_settings import Pack
from headrace.config.mistakes import defaults
from headrace.convert.folders import images_among, shuffled
from headrace.convert.layouts import (
    IMAGE_FOLDERS,
    MASK_FOLDERS,
    VOC_IMAGES,
    VOC_MASKS,
    left_out,
    lying_in,
    path_columns,
)
from headrace.convert.source import Chunk, LateColumn, Source, read_text, upright_size
from headrace.convert.voc import listed_splits
from headrace.errors import BadRow, HeadraceError
from headrace.images.codecs.masks import read_mask
from headrace.lake.schema import CLASS_NAMES
from headrace.lake.storage import Storage

_MASK_ENDING = re.compile(r"[_-](mask|label|seg|segmentation|gt)$", re.I)
_LISTS_OF_NAMES = ("classes.txt", "class_names.txt")


def mask_field(names: Sequence[str]) -> pa.Field:
    return pa.field("mask", pa.large_binary(), metadata={CLASS_NAMES: json.dumps(list(names))} if names else None)


def read_masks(storage: Storage, root: str, listed: Sequence[str], config: Pack, *, is_voc: bool) -> Source:
    """An image's mask has its name, perhaps with an ending such as `_mask`. It may lie in `pack.masks`."""

    def find(folder: str | None, usual: Sequence[str]) -> dict[str, str]:
        """Each file's key, by its URL."""
        if folder:
            return {f"{folder}/{path}": posixpath.splitext(path)[0] for path in images_among(storage.walk(folder))}
        return {f"{root}/{path}": key for path, key in lying_in(images_among(listed), usual).items()}

    images = find(config.images, [VOC_IMAGES] if is_voc else IMAGE_FOLDERS)
    masks, keys = find(config.masks, [VOC_MASKS] if is_voc else MASK_FOLDERS), set(images.values())
    mask_of: dict[str, str] = {}
    for url, key in masks.items():
        if (other := mask_of.setdefault(key if key in keys else _MASK_ENDING.sub("", key), url)) != url:
            raise HeadraceError(f"{other} and {url} are both masks of one image. Move one away.")
    if not (urls := shuffled([url for url, key in images.items() if key in mask_of])):
        way_out = (
            f"Rename them so that {min(images)} has one, in place of such as {min(masks)}."
            if images and masks
            else "Name their folders with pack.images and pack.masks or, for class folders, set pack.format=folder."
        )
        raise HeadraceError(f"pack.source={root} has no image with a mask of its name. {way_out}")

    def mask(row: int, image: bytes) -> bytes:
        content = storage.read(url := mask_of[images[urls[row]]])
        try:
            height, width = read_mask(memoryview(content), defaults()["data"]["max_pixels"]).shape
        except BadRow as error:
            raise HeadraceError(f"Cannot pack {url}: {error}.") from None
        if (size := upright_size(image)) not in (None, (width, height)):
            assert size
            raise HeadraceError(f"{url} is {width}×{height}, but its image, upright, is {size[0]}×{size[1]}. Mend one.")
        return content

    paths = [url.removeprefix(f"{root}/") for url in urls]
    splits = listed_splits(storage, root, listed, [images[url] for url in urls], "Segmentation", config.encoding)
    notes = left_out((url for url, key in images.items() if key not in mask_of), "image(s) without a mask")
    notes += left_out((url for key, url in mask_of.items() if key not in keys), "mask(s) without an image")
    names = [read_text(storage, f"{root}/{path}", config.encoding) for path in _LISTS_OF_NAMES if path in listed]
    field = mask_field([name.strip() for text in names[:1] for name in text.strip().splitlines()])
    return Source([Chunk(pa.table(path_columns(paths, splits)), urls)], notes, late=[LateColumn(field, mask)])
