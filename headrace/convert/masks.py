"""Reads a folder of images beside a folder of their masks, Pascal VOC's among them. Masks are stored as they are."""

import json
from collections.abc import Sequence

import pyarrow as pa

from headrace.config.command_settings import Pack
from headrace.config.shipped import defaults
from headrace.convert.folder import Folder, pair_masks, shuffled
from headrace.convert.rows import Chunk, Rows, left_out, upright_size
from headrace.convert.split_lists import Splits
from headrace.errors import BadRow, HeadraceError
from headrace.images.codecs.masks import read_mask
from headrace.lake.schema import CLASS_NAMES

_LISTS_OF_NAMES = ("classes.txt", "class_names.txt")


def mask_field(names: Sequence[str]) -> pa.Field:
    return pa.field("mask", pa.large_binary(), metadata={CLASS_NAMES: json.dumps(list(names))} if names else None)


def read_masks(folder: Folder, config: Pack, *, is_voc: bool) -> Rows:
    """An image's mask has its name, perhaps with an ending such as `_mask`. It may lie in `pack.masks`."""
    images, mask_of = pair_masks(folder, config, is_voc=is_voc)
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
