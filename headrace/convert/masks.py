"""Reads a folder of images beside a folder of their masks, Pascal VOC's among them. Masks are stored as they are."""

import json
import re
from collections.abc import Sequence
from functools import partial

import pyarrow as pa

from headrace.config.command_settings import Pack
from headrace.config.shipped import defaults
from headrace.convert.folder import (
    IMAGE_FOLDERS,
    IMAGE_SUFFIXES,
    MASK_FOLDERS,
    VOC_IMAGES,
    VOC_MASKS,
    Folder,
    grouped,
    only_image,
    role_of,
    shuffled,
)
from headrace.convert.rows import Chunk, Rows, left_out, upright_size
from headrace.convert.split_lists import Splits
from headrace.errors import BadRow, HeadraceError
from headrace.images.codecs.masks import read_mask
from headrace.lake.schema import CLASS_NAMES

_without_ending = partial(re.compile(r"[_-](mask|label|seg|segmentation|gt)(_\d+)?$", re.I).sub, "")
_UNREAD_MASKS = (".npy", ".npz", ".mat", ".json", ".gz", ".nii")
_LISTS_OF_NAMES = ("classes.txt", "class_names.txt")


def mask_field(names: Sequence[str]) -> pa.Field:
    return pa.field("mask", pa.large_binary(), metadata={CLASS_NAMES: json.dumps(list(names))} if names else None)


def masks_beside_images(images: dict[str, str]) -> dict[str, str]:
    """Those of these files, with their keys, that are named for another, as `a_mask.png` is for `a.jpg`."""
    keys = set(images.values())
    named = {path: key for path, key in images.items() if (stem := _without_ending(key)) != key and stem in keys}
    return {path: key for path, key in named.items() if not path.lower().endswith((".jpg", ".jpeg"))}


def _pair(folder: Folder, config: Pack, *, is_voc: bool) -> tuple[dict[str, str], dict[str, str]]:
    """Return the key of every image, and the mask of those that have one, by URL. Raises if a mask would be lost."""

    def find(given: str | None, usual: Sequence[str], suffixes: Sequence[str]) -> dict[str, str]:
        top = Folder(folder.storage, given, folder.encoding) if given else folder
        return {top.url(path): key for path, key in top.ending_in(*suffixes).items() if given or role_of(path) in usual}

    images = find(config.images, [VOC_IMAGES] if is_voc else IMAGE_FOLDERS, IMAGE_SUFFIXES)
    if not images and not config.images:
        images = {folder.url(path): key for path, key in folder.photos().items()}
    annotations = find(config.masks, [VOC_MASKS] if is_voc else MASK_FOLDERS, IMAGE_SUFFIXES + _UNREAD_MASKS)
    pictures = {url: key for url, key in annotations.items() if url.lower().endswith(IMAGE_SUFFIXES)}
    masks = pictures or masks_beside_images(images)
    images = {url: key for url, key in images.items() if url not in masks}
    images_by_key, strays = grouped(images.items()), []
    mask_of: dict[str, str] = {}
    for url, key in masks.items():
        if not (own := images_by_key.get(key) or images_by_key.get(_without_ending(key))):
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
        if url not in pictures and bare & {key, _without_ending(key)}:
            raise HeadraceError(f"The mask {url} is not an image. Save it as a PNG, or move it away.")
    return images, mask_of


def read_masks(folder: Folder, config: Pack, *, is_voc: bool) -> Rows:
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
    return Rows([Chunk(splits.table(urls), urls)], notes, late={field: mask}, annotations=mask_of.values())
