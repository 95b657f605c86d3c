"""Reads a folder of images beside a folder of their masks, Pascal VOC's among them. Masks are stored as they are."""

import json
import re
from collections.abc import Sequence

import pyarrow as pa

from headrace.config.command_settings import Pack
from headrace.config.shipped import defaults
from headrace.convert.folders import IMAGE_SUFFIXES, is_visible, shuffled
from headrace.convert.pairing import (
    IMAGE_FOLDERS,
    MASK_FOLDERS,
    VOC_IMAGES,
    VOC_MASK_FOLDERS,
    Folder,
    by_key,
    keys_of,
    only_image,
    role_of,
)
from headrace.convert.source import Chunk, LateColumn, Source, left_out, upright_size
from headrace.convert.split_lists import Splits
from headrace.errors import BadRow, HeadraceError
from headrace.images.codecs.masks import read_mask
from headrace.lake.schema import CLASS_NAMES

_MASK_ENDING = re.compile(r"[_-](mask|label|seg|segmentation|gt)(_\d+)?$", re.I)
_UNREAD_MASKS = (".npy", ".npz", ".mat", ".json", ".gz", ".nii")
_LISTS_OF_NAMES = ("classes.txt", "class_names.txt")


def mask_field(names: Sequence[str]) -> pa.Field:
    return pa.field("mask", pa.large_binary(), metadata={CLASS_NAMES: json.dumps(list(names))} if names else None)


def masks_beside_images(images: dict[str, str]) -> dict[str, str]:
    """Those of these files, with their keys, that are named for another, as `a_mask.png` is for `a.jpg`."""
    keys = set(images.values())
    named = {
        path: key for path, key in images.items() if _MASK_ENDING.search(key) and _MASK_ENDING.sub("", key) in keys
    }
    return {path: key for path, key in named.items() if not path.lower().endswith((".jpg", ".jpeg"))}


def _pair(folder: Folder, config: Pack, *, is_voc: bool) -> tuple[dict[str, str], dict[str, str]]:
    """Return the key of every image, and the mask of those that have one, by URL. Raises if a mask would be lost."""

    def find(given: str | None, usual: Sequence[str]) -> dict[str, str]:
        files = folder.storage.walk(given) if given else [path for path in folder.files if role_of(path) in usual]
        return {f"{given or folder.root}/{path}": key for path, key in keys_of(filter(is_visible, files)).items()}

    def pictures(files: dict[str, str]) -> dict[str, str]:
        return {url: key for url, key in sorted(files.items()) if url.lower().endswith(IMAGE_SUFFIXES)}

    images = pictures(find(config.images, [VOC_IMAGES] if is_voc else IMAGE_FOLDERS))
    if not images and not config.images:
        images = {folder.url(path): key for path, key in folder.photos().items()}
    annotations = find(config.masks, VOC_MASK_FOLDERS if is_voc else MASK_FOLDERS)
    masks = pictures(annotations) or masks_beside_images(images)
    images = {url: key for url, key in images.items() if url not in masks}
    images_by_key, strays = by_key(images), []
    mask_of: dict[str, str] = {}
    for url, key in masks.items():
        if not (own := images_by_key.get(key) or images_by_key.get(_MASK_ENDING.sub("", key))):
            strays.append(url)
        elif (other := mask_of.setdefault(only_image(own, url), url)) != url:
            raise HeadraceError(f"{other} and {url} are both masks of one image. Move one away.")
    if not mask_of:
        way_out = (
            f"Rename them so that {min(images)} has one, in place of such as {min(masks)}."
            if images and masks
            else "Name their folders with pack.images and pack.masks or, for class folders, set pack.format=folder."
        )
        raise HeadraceError(f"pack.source={folder.root} has no image with a mask of its name. {way_out}")
    if strays:
        raise HeadraceError(f"The mask {strays[0]} has no image of its name. Add or rename its image, or move it away.")
    bare = {key for url, key in images.items() if url not in mask_of}
    for url, key in annotations.items():
        if url.lower().endswith(_UNREAD_MASKS) and bare & {key, _MASK_ENDING.sub("", key)}:
            raise HeadraceError(f"The mask {url} is not an image. Save it as a PNG, or move it away.")
    return images, mask_of


def read_masks(folder: Folder, config: Pack, *, is_voc: bool) -> Source:
    """An image's mask has its name, perhaps with an ending such as `_mask`. It may lie in `pack.masks`."""
    images, mask_of = _pair(folder, config, is_voc=is_voc)
    splits = Splits(folder, images, mask_of)
    splits.add_usual_lists("Segmentation")
    for url, split in sorted(splits.listed().items()):
        if url not in mask_of and split != "test":
            raise HeadraceError(f"{url} is listed for {split}, but has no mask. Add one, or take it off the list.")
    urls = shuffled([url for url in images if url in mask_of])

    def mask(row: int, image: bytes) -> bytes:
        content = folder.storage.read(url := mask_of[urls[row]])
        try:
            height, width = read_mask(memoryview(content), defaults()["data"]["max_pixels"]).shape
        except BadRow as error:
            raise HeadraceError(f"Cannot pack {url}: {error}.") from None
        if (size := upright_size(image)) and size != (width, height):
            raise HeadraceError(f"{url} is {width}×{height}, but its image, upright, is {size[0]}×{size[1]}. Mend one.")
        return content

    notes = left_out(images.keys() - mask_of.keys(), "image(s) without a mask")
    lists = [path for path in folder.files if path.rpartition("/")[2] in _LISTS_OF_NAMES]
    names = folder.text(min(lists, key=len)).strip().splitlines() if lists else []
    field = mask_field([name.strip() for name in names])
    chunk = Chunk(pa.table(splits.columns(urls)), urls)
    return Source([chunk], notes, late=[LateColumn(field, mask)], annotations=mask_of.values())
