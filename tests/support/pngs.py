"""Makes seeded PNGs and WebPs of every kind, and damages them."""

import struct
import zlib

import numpy as np
from PIL import Image

from headrace.images.codecs import png
from tests.support.jpegs import exif, random_content
from tests.support.tables import encode

_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type


def chunk(kind, content=b""):
    return len(content).to_bytes(4) + kind + content + zlib.crc32(kind + content).to_bytes(4)


def random_png(rng, longest=60):
    """Its rows are random bytes under random filters, which any PNG may hold, so that every prediction is met."""
    height, width = rng.integers(1, rng.choice([6, longest]), 2).tolist()
    colour, bits = int(rng.choice([0, 2, 2, 2, 3, 4, 6])), 8
    if rng.random() < 0.1:
        bits = 16 if colour in (2, 4, 6) else 4
    rows = rng.integers(0, rng.choice([3, 256]), (height, 1 - (-width * _CHANNELS[colour] * bits // 8)), np.uint8)
    rows[:, 0] = rng.integers(0, 5, height) if rng.random() < 0.7 else rng.integers(5)
    stream = zlib.compress(rows.tobytes(), int(rng.choice([0, 1, 6])))
    step = int(rng.choice([len(stream), len(stream) - 2, 100]))
    transparency = {0: b"\0\1", 2: bytes(6), 3: rng.bytes(9)}.get(colour)
    others = [
        chunk(b"tEXt", b"Comment\0hello"),
        chunk(b"gAMA", (45455).to_bytes(4)),
        chunk(b"iCCP", b"odd\0\0" + zlib.compress(bytes(200))),
        chunk(b"eXIf", exif(int(rng.integers(1, 9))).tobytes()[6:]),
        chunk(b"tRNS", transparency) if transparency else b"",
        chunk(b"prVt", b"private"),
    ]
    before, after = ([own for own in others if rng.random() < share] for share in (rng.choice([0, 0.4]), 0.06))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour, 0, 0, 0))
    palette = chunk(b"PLTE", rng.bytes(3 * rng.choice([16, 256]))) if colour == 3 else b""
    parts = [chunk(b"IDAT", stream[start : start + step]) for start in range(0, len(stream), step)]
    return b"".join([png.SIGNATURE, header, palette, *before, *parts, *after, chunk(b"IEND")])


def random_webp(rng, longest=70):
    height, width = rng.integers(1, rng.choice([8, longest]), 2)
    image = random_content(rng, height, width)
    if rng.random() < 0.3:
        image = np.dstack([image, random_content(rng, height, width)[..., 0]])
    options = {"quality": int(rng.choice([5, 50, 80, 100])), "lossless": rng.random() < 0.25}
    options["method"] = int(rng.choice([0, 2]))
    if rng.random() < 0.25:
        options["exif"] = exif(int(rng.integers(1, 9)))
    if rng.random() < 0.15:
        options["icc_profile"] = b"odd"
    if rng.random() < 0.05:
        options |= {"save_all": True, "append_images": [Image.fromarray(~image)]}
    return encode(image, "WEBP", **options)


def damaged_bytes(rng, data):
    """Flips a bit, overwrites or removes a few bytes, or cuts the end off."""
    place = int(rng.integers(min(len(data), 60) if rng.random() < 0.3 else len(data)))
    flipped, count = bytes([data[place] ^ 1 << rng.integers(8)]), int(rng.integers(1, 9))
    patch, removed = [(flipped, 1), (flipped, 1), (rng.bytes(count), count), (b"", count), (b"", len(data))][
        rng.integers(5)
    ]
    return data[:place] + patch + data[place + removed :]


def miswritten_png(rng, data):
    """Damages a chunk or the rows, repeats a chunk or leaves one out, and gives every chunk its right checksum."""
    chunks = [(kind, bytes(whole[8:-4])) for kind, whole in png.chunks(memoryview(data)) if kind]
    place, way = int(rng.integers(len(chunks) - 1)), rng.integers(5)
    kind, content = chunks[place]
    if way < 2:
        chunks[place] = kind, damaged_bytes(rng, content)
    elif way == 2:
        chunks.insert(int(rng.integers(1, len(chunks))), chunks[place])
    elif way == 3:
        del chunks[place]
    else:
        rows = zlib.decompress(b"".join(content for kind, content in chunks if kind == b"IDAT"))
        stream = zlib.compress(damaged_bytes(rng, rows) if rng.random() < 0.8 else rows + bytes(9))
        first = [kind for kind, _ in chunks].index(b"IDAT")
        chunks = [*chunks[:first], (b"IDAT", stream), *(own for own in chunks[first:] if own[0] != b"IDAT")]
    return png.SIGNATURE + b"".join(chunk(*own) for own in chunks)
