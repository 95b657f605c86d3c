"""Images and paths that are huge, thin, damaged, or not what they should be."""

import io
import tracemalloc
import zipfile
from contextlib import contextmanager

import cv2
import numpy as np
import pytest
from PIL import Image, ImageFile

from headrace.cells.confinement import Confinement
from headrace.errors import BadRow, HeadraceError
from headrace.images.codecs.decode import StoredImage
from headrace.images.resize import resized_window
from headrace.kernel import jpeg, library
from tests.support.tables import encode, photos, pixels, write


def one_image(folder, cell, *overrides):
    path = write(folder / "t.parquet", {"image": [cell], "label": [0]})
    return photos(path, "augment=none", "image_size=8", "loader.batch_size=1", *overrides).batch(0)["image"][0]


def decoded(content, max_pixels=10**6):
    image = StoredImage(memoryview(content), max_pixels=max_pixels, fast=True)
    return image.crop((0, 0, image.height, image.width))


@contextmanager
def in_little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 30 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("mode", ["L", "P", "RGBA"])
def test_a_png_with_any_flipped_bit_is_bad_or_unharmed(mode):
    sound = encode(Image.fromarray(pixels(0, 9, 9)).convert(mode), "PNG")
    expected, bad = decoded(sound), 0
    for place in range(len(sound)):
        try:
            assert np.array_equal(decoded(sound[:place] + bytes([sound[place] ^ 4]) + sound[place + 1 :]), expected)
        except BadRow:
            bad += 1
    assert bad > len(sound) - 20


def test_a_large_colour_profile_or_text_does_not_matter():
    from PIL.PngImagePlugin import PngInfo

    (text := PngInfo()).add_text("note", "x" * 2**21, zip=True)
    assert np.array_equal(decoded(encode(pixels(0), "PNG", icc_profile=bytes(2**21), pnginfo=text)), pixels(0))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("suffix", [".png", ".tiff"])
def test_twelve_bits_in_sixteen_stop_until_a_setting_decides(tmp_path, suffix, channels):
    grey = np.arange(0, 256, 4).reshape(8, 8, 1)
    content = cv2.imencode(suffix, (16 * grey).astype(np.uint16).repeat(channels, 2))[1].tobytes()
    assert one_image(tmp_path, content, "data.image_bits=12").tolist() == grey.repeat(3, 2).tolist()
    assert one_image(tmp_path, content, "data.image_bits=16").max() == 15
    with pytest.raises(HeadraceError, match=r"Set data\.image_bits=12"):
        one_image(tmp_path, content)
    with pytest.raises(HeadraceError, match=r"too large for data\.image_bits=10"):
        one_image(tmp_path, content, "data.image_bits=10")


@pytest.mark.skipif(not (library.find() and jpeg.resizes_as_opencv()), reason="this OpenCV rounds in its own way")
@pytest.mark.parametrize(("stored", "size"), [((1, 300), (20, 6000)), ((500, 3), (4000, 24)), ((90, 70), (41, 33))])
def test_a_window_of_a_resize_has_the_pixels_of_the_whole(stored, size):
    image = np.random.default_rng(0).integers(0, 256, (*stored, 3), np.uint8)
    whole = cv2.resize(image, size[::-1])
    for top, left in [(0, 0), (size[0] // 2 - 9, size[1] // 2 - 9), (size[0] - 18, size[1] - 18)]:
        assert np.array_equal(resized_window(image, size, (top, left, 18, 18)), whole[top : top + 18, left : left + 18])


def test_a_very_thin_image_takes_little_memory(tmp_path):
    content = encode(Image.new("RGB", (60_000, 1), "red"), "PNG")
    one_image(tmp_path, content)
    with in_little_memory():
        assert (one_image(tmp_path, content, "image_size=224") == (255, 0, 0)).all()


def test_the_limit_on_pixels_comes_before_any_allocation(tmp_path):
    gif = bytearray(encode(Image.new("P", (4, 4)), "GIF", disposal=2, duration=10))
    gif[6:10] = b"\xff" * 4
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file, file.open("a.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "|u1", "fortran_order": False, "shape": (50_000,) * 2})
    for content in (bytes(gif), archive.getvalue()):
        with pytest.raises(BadRow, match=r"data\.max_pixels"):
            decoded(content)
    for size, reason in {2**28: "is not an image", 2**31: "larger than any image"}.items():
        with (tmp_path / "film").open("wb") as file:
            file.truncate(size)
        with in_little_memory(), pytest.raises(HeadraceError, match=reason):
            one_image(tmp_path, "film")


@pytest.mark.parametrize("error", [MemoryError(), OSError("out of memory when reading image file")])
def test_running_out_of_memory_is_no_bad_row(tmp_path, monkeypatch, error):
    def fail(self):
        raise error

    content = encode(pixels(0), "BMP")
    monkeypatch.setattr(ImageFile.ImageFile, "load", fail)
    with pytest.raises(HeadraceError, match="Memory ran out"):
        one_image(tmp_path, content, "data.max_bad_rows=5")


@pytest.mark.parametrize("cell", ["x" * 300, "x/" * 3000, "a.png/b.png", "loop", "a\0.png"])
def test_a_path_that_cannot_exist_is_a_bad_row(tmp_path, cell):
    (tmp_path / "a.png").write_bytes(encode(pixels(0), "PNG"))
    (tmp_path / "loop").symlink_to("loop")
    path = write(tmp_path / "t.parquet", {"image": [cell, "a.png"], "label": [0, 0]})
    assert photos(path, "loader.batch_size=2", "data.max_bad_rows=1").batch(0)["row_id"].tolist() == [1, 1]


@pytest.mark.parametrize("start", [b"", b"P6 ", b"\x93NUMPY\x01\x00\x08\x00"])
def test_nothing_is_quoted_from_a_file_that_a_cell_names(tmp_path, start):
    (tmp_path / "private").write_bytes(start + b"hunter2 and more")
    with pytest.raises(HeadraceError, match="Bad row 0") as raised:
        one_image(tmp_path, "private")
    assert "hunter" not in str(raised.value)


def test_dark_images_do_not_stop_a_table_that_uses_16_bits_or_8(tmp_path):
    dark, bright = (encode(np.full((4, 4), level, np.uint16), "PNG") for level in (900, 60_000))
    for images in ([dark] * 29 + [bright] + [dark] * 70, [dark] + [encode(pixels(0), "PNG")] * 99):
        path = write(tmp_path / "t.parquet", {"image": images, "label": [0] * 100}, 10)
        assert photos(path, "shuffle.enabled=false").batch(0)["image"][0].max() == 900 >> 8
    path = write(tmp_path / "t.parquet", {"image": [encode(pixels(0))] * 50 + [dark] * 50, "label": [0] * 100}, 10)
    with pytest.raises(HeadraceError, match=r"Set data\.image_bits=10"):
        photos(path)


def test_paths_are_confined_to_their_root(tmp_path):
    (root := tmp_path / "table").mkdir()
    for path in (root / "in.png", outside := tmp_path / "table.png"):
        path.write_bytes(encode(pixels(0, 8, 8), "PNG"))
    (root / "link.png").symlink_to(outside)
    (root / "up").symlink_to(tmp_path)
    (alias := tmp_path / "alias").symlink_to(root)
    expected = one_image(alias, str(root / "in.png"))
    for cell in ("../table.png", str(outside), f"file://{root}/../table.png", "link.png", "up/table.png"):
        with pytest.raises(HeadraceError, match=r"lies outside .* data\.image_root"):
            one_image(root, cell)
    assert np.array_equal(one_image(root, "link.png", "data.confine_paths=false"), expected)
    assert np.array_equal(one_image(root, str(outside), f"data.image_root={tmp_path}"), expected)


def test_listed_tables_do_not_open_the_folder_that_they_share(tmp_path):
    for name in ("a", "b", "private"):
        write(tmp_path / name / "t.parquet", {"image": [f"{name}/x.png"] * 4, "label": [0] * 4})
        (tmp_path / name / "x.png").write_bytes(encode(pixels(0), "PNG"))
    listed = f"[{tmp_path}/a/t.parquet,{tmp_path}/b]"
    assert photos(listed).batch(0)["valid"].all()
    write(tmp_path / "b" / "t.parquet", {"image": ["private/x.png"] * 4, "label": [0] * 4})
    with pytest.raises(HeadraceError, match="lies outside"):
        photos(listed).batch(0)


def test_links_to_the_blobs_of_hugging_faces_cache_are_inside(tmp_path):
    revision = tmp_path / "datasets--own--pets" / "snapshots" / "abc"
    revision.mkdir(parents=True)
    for name in ("pets", "secret"):
        (blobs := tmp_path / f"datasets--own--{name}" / "blobs").mkdir(parents=True)
        (blobs / "0").write_bytes(encode(pixels(0, 8, 8), "PNG"))
        (revision / f"{name}.png").symlink_to(blobs / "0")
    assert np.array_equal(one_image(revision, "pets.png"), pixels(0, 8, 8))
    for cell in ("secret.png", "../../blobs/0"):
        with pytest.raises(HeadraceError, match="lies outside"):
            one_image(revision, cell)


def test_a_url_cannot_climb_out_of_its_root():
    confinement = Confinement(["memory://lake/table"])
    assert confinement.holds("memory://lake/table/a..b/x.png")
    for path in ("table2/x", "table/../x", "table/%2e%2e/x", "private?/../table/x", "table/..\\x"):
        assert not confinement.holds(f"memory://lake/{path}")


def test_a_hot_pixel_does_not_hide_that_a_table_uses_twelve_bits(tmp_path):
    levels = np.full((40, 40), 2048, np.uint16)
    levels[3, 3] = 65535
    path = write(tmp_path / "t.parquet", {"image": [encode(levels, "PNG")] * 8, "label": [0, 1] * 4})
    with pytest.raises(HeadraceError, match=r"Set data\.image_bits=12"):
        photos(path)
    image = photos(path, "data.image_bits=12", "image_size=40", "augment=none").batch(0)["image"][0, :, :, 0]
    assert (image[3, 3], image[20, 20]) == (255, 128)


def test_dim_validation_images_stop_after_bright_training_images(tmp_path):
    for name, level in (("t", 40_000), ("v", 4000)):
        write(tmp_path / name, {"image": [encode(np.full((8, 8), level, np.uint16), "PNG")] * 16, "label": [0, 1] * 8})
    with pytest.raises(HeadraceError, match="nearly black"):
        photos(tmp_path / "t", f"data.val_path={tmp_path}/v")
