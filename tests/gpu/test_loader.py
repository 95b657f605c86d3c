"""A loader gives a GPU what it gives the CPU, in a loop of one's own and in the frameworks."""

import threading
import time
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from accelerate import Accelerator
from PIL import ExifTags, Image
from torch.nn.utils.rnn import pack_sequence

import headrace
from headrace.batching.values import each_leaf
from tests.support import frameworks, trainers
from tests.support.jpegs import with_short_scan, with_stray_marker, without_segments
from tests.support.media import moving, sound, video, wave
from tests.support.scenes import patches, plain, scene
from tests.support.tables import encode, pixels, write
from tests.support.texts import documents

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")]
ROWS = 30
NUMBERS = ("bool", "int8", "uint8", "uint16", "uint32", "uint64", "float16", "float32", "float64")


def nested(samples):
    ids = torch.tensor([sample["id"] for sample in samples])
    return {"ids": [ids, (ids[::2], ids.expand(2, -1).T)], "none": ids[:0], "half": ids.bfloat16(), "name": "text"}


def shapes():
    return {"image": [encode(pixels(n, 40, 30 + 30 * (n % 2))) for n in range(ROWS)], "label": [0, 1] * (ROWS // 2)}


def media():
    cells = {"video": video(moving(0, 9)), "audio": sound(wave(0, 999)), "slides": [encode(pixels(0))] * 2}
    return {name: [cell] * ROWS for name, cell in cells.items()}


MEDIA = {"video": headrace.fields.Video(3, 2), "audio": headrace.fields.Audio(8000), "slides": headrace.fields.Image()}
KINDS = {  # the columns, the settings, and the arguments of `load`
    "images": (shapes, ["image_size=16", "batch_mix.cutmix=1"], {}),
    "masks": (lambda: patches(ROWS), ["task=segment", "image_size=16"], {}),
    "boxes": (lambda: plain(ROWS) | {"image": [scene()] * ROWS}, ["task=detect", "image_size=32"], {}),
    "packed": (lambda: {"text": documents(ROWS)}, ["task=clm", "text.max_length=16", "text.eos_id=1"], {}),
    "media": (media, ["image_size=16"], {"fields": MEDIA}),
    "numbers": (
        lambda: {name: np.arange(ROWS).astype(name) for name in NUMBERS} | {"name": ["text"] * ROWS},
        ["task=raw", f"data.keep=[{','.join(NUMBERS)},name]"],
        {},
    ),
    "collated": (lambda: {"id": range(ROWS)}, [], {"collate": nested}),
}


def leaves(batch):
    each_leaf((found := []).append, dict(batch))
    return found


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        for own, other in zip(leaves({name: found[name]}), leaves({name: expected[name]}), strict=True):
            if torch.is_tensor(other):
                assert own.is_cuda != name.startswith("max_length_"), name  # which FlashAttention reads on the CPU
                torch.testing.assert_close(own.cpu(), other, msg=name)
            else:
                np.testing.assert_array_equal(own, other)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_batch_is_that_of_the_cpu_in_two_epochs(kind):
    columns, typed, arguments = KINDS[kind]
    typed = [f"data.path={write(Path('t.parquet'), columns(), 7)}", "loader.batch_size=8", *typed]
    pipe = headrace.load(*typed, "loader.drop_last=false", **arguments)
    with closing(pipe.loader("cuda", workers=2)) as on_gpu, closing(pipe.loader(workers=2)) as on_cpu:
        for _ in range(2):
            for found, expected in zip(on_gpu, on_cpu, strict=True):
                assert_equal(found, expected)


def test_a_state_does_not_count_the_batch_that_is_copied_ahead(table):
    pipe = headrace.load(f"data.path={table}", "image_size=16", "loader.batch_size=8")
    first, second = pipe.loader("cuda", workers=2), pipe.loader("cuda", workers=2)
    rows = [batch["row_id"].tolist() for batch in islice(first, 4)]
    second.load_state_dict(first.state_dict())
    rows += [batch["row_id"].tolist() for batch in second]
    assert rows == [pipe.batch(step)["row_id"].tolist() for step in range(pipe.steps_per_epoch)]


def test_loops_that_are_left_early_leave_no_memory_or_threads_behind(table):
    loader = headrace.load(f"data.path={table}", "image_size=224", "loader.batch_size=8").loader("cuda", workers=2)

    def held_after(loops):
        for _ in range(loops):
            next(iter(loader))
        time.sleep(1)
        torch.cuda.synchronize()
        return torch.cuda.memory_reserved(), threading.active_count()

    torch.cuda.empty_cache()
    before, after = held_after(3), held_after(20)
    assert after[0] <= before[0] + 2**26 and after[1] <= before[1]


def test_a_loop_that_never_waits_for_its_gpu_does_not_fill_it_with_batches(table):
    loader = headrace.load(f"data.path={table}", "image_size=512", "loader.batch_size=4").loader("cuda", workers=2)
    busy = torch.ones(12_000, 12_000, device="cuda")
    out = busy @ busy
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for batch in loader:
        torch.mm(busy, busy, out=out)
        size = batch["image"].nbytes
    assert torch.cuda.memory_reserved() - before < 15 * size  # of the epoch's 30


def unusual(samples):
    eye = torch.eye(len(samples))
    packed = pack_sequence([torch.ones(1 + n, 2) for n in range(len(samples))], enforce_sorted=False)
    sparse = [eye.to_sparse(), eye.to_sparse_csr(), eye.to_sparse_csc()]
    return {"sparse": sparse, "packed": packed, "expanded": eye[0].bfloat16().expand(2, -1)}


def test_sparse_packed_and_expanded_tensors_reach_the_gpu():
    pipe = headrace.load(
        f"data.path={write(Path('t.parquet'), {'id': range(4)})}", "loader.batch_size=4", collate=unusual
    )
    (batch,) = pipe.loader("cuda", workers=1)
    assert all(own.is_cuda and torch.equal(own.to_dense().cpu(), torch.eye(4)) for own in batch["sparse"])
    assert torch.nn.LSTM(2, 3).cuda()(batch["packed"])[0].data.shape == (10, 3)
    assert batch["expanded"].tolist() == [[1, 0, 0, 0]] * 2


@pytest.mark.parametrize("decode", ["actors", "device"])
@pytest.mark.parametrize("has_own_stream", [False, True])
def test_batches_that_are_made_ahead_of_a_busy_gpu_are_whole(tmp_path, decode, has_own_stream):
    cells = [encode(pixels(n), subsampling=0) for n in range(640)]  # nvJPEG enlarges subsampled colours in its own way
    path = write(tmp_path / "t.parquet", {"image": cells, "label": [0, 1] * 320}, 10)
    typed = [f"data.path={path}", "image_size=32", "loader.batch_size=16"]
    images = []
    with torch.cuda.stream(torch.cuda.Stream() if has_own_stream else None):
        busy = torch.ones(4096, 4096, device="cuda")
        for batch in headrace.load(*typed, f"loader.decode={decode}").loader(device="cuda"):
            for _ in range(10):
                busy @ busy
            images.append(batch["image"].clone())
    torch.cuda.synchronize()
    for image, expected in zip(images, headrace.load(*typed).loader(), strict=True):
        assert (image.cpu() - expected["image"]).abs().mean((1, 2, 3)).max() < 0.1
    for image, idle in zip(images, headrace.load(*typed, f"loader.decode={decode}").loader("cuda"), strict=True):
        assert torch.equal(image, idle["image"])


def turned(image):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encode(image, exif=exif)


def with_sampling(factor, image):
    return cv2.imencode(".jpg", np.asarray(image), [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor])[1].tobytes()


SAVED_AS = {
    "4:2:0": encode,
    "4:2:2": lambda image: encode(image, subsampling=1),
    "4:4:4": lambda image: encode(image, subsampling=0),
    "4:1:1": partial(with_sampling, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_411),
    "4:4:0": partial(with_sampling, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_440),
    "progressive": lambda image: encode(image, progressive=True),
    "grey": lambda image: encode(image.convert("L")),
    "grey and progressive": lambda image: encode(image.convert("L"), progressive=True),
    "grey and subsampled": lambda image: encode(image.convert("L"), subsampling=2),
    "16-bit tables": lambda image: encode(image, qtables=[[300] * 64] * 2),
    "no Huffman tables": lambda image: without_segments(encode(image), 0xC4),
    "no quantisation tables": lambda image: without_segments(encode(image), 0xDB),
    "CMYK": lambda image: encode(image.convert("CMYK")),
    "RGB": lambda image: encode(image, keep_rgb=True),
    "restart markers": lambda image: encode(image, restart_marker_blocks=3),
    "bytes after the end": lambda image: encode(image) + bytes(99),
    "two pictures": lambda image: encode(image, "MPO", save_all=True, append_images=[image.rotate(180)]),
    "turned": turned,
    "PNG": lambda image: encode(image, "PNG"),
    "one pixel": lambda image: encode(image.resize((1, 1))),
    "cut short": lambda image: encode(image)[:1500],
    "short scan": lambda image: with_short_scan(encode(image)),
    "stray marker": lambda image: with_stray_marker(encode(image)),
    "no image": lambda image: b"\xff\xd8 no image",
}


@pytest.mark.parametrize("augment", ["imagenet", "none"])
@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_the_gpu_decodes_what_the_cpu_does(saved_as, augment):
    images = [Image.fromarray(pixels(n, 97 + 40 * n, 131 + 9 * n)) for n in range(16)]
    cells = [(SAVED_AS[saved_as] if n % 2 else encode)(image) for n, image in enumerate(images)]
    path = write(Path("t.parquet"), {"image": cells, "label": [0, 1] * 8})
    typed = [f"data.path={path}", "image_size=64", "loader.batch_size=16", f"augment={augment}", "data.max_bad_rows=8"]
    (found,) = headrace.load(*typed, "loader.decode=device").loader("cuda", normalize=False, workers=1)
    (expected,) = headrace.load(*typed).loader(normalize=False, workers=1)
    assert found["valid"].tolist() == expected["valid"].tolist()
    assert (found["image"].cpu().float() - expected["image"]).abs().mean((1, 2, 3)).max() < 3


@pytest.fixture
def frameworks_on_gpu(monkeypatch):
    def new_accelerator(**options):
        frameworks.forget_accelerator()
        return Accelerator(**options)

    monkeypatch.setitem(frameworks.QUIET, "accelerator", "cuda")
    monkeypatch.setattr(frameworks, "new_accelerator", new_accelerator)
    yield
    frameworks.forget_accelerator()


@pytest.mark.parametrize("kind", frameworks.ROWS)
@pytest.mark.parametrize("check", frameworks.CHECKS)
def test_in_a_framework_losses_metrics_and_a_resume_are_those_of_a_dataloader(frameworks_on_gpu, tmp_path, check, kind):
    torch.cuda.reset_peak_memory_stats()
    check(frameworks.write_tables(tmp_path), kind)
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated()


@pytest.mark.parametrize("name", [name for name, case in trainers.CASES.items() if case.base not in trainers.IN_TRL])
def test_the_trainer_gives_what_the_stock_class_does(frameworks_on_gpu, tmp_path, name):
    folder = trainers.write_tables(tmp_path / "tables") / "short"
    expected = trainers.stock_outcome(name, folder, tmp_path, use_cpu=False)
    trainers.assert_close(trainers.our_outcome(name, folder, tmp_path, use_cpu=False, **trainers.SAVING), expected)
    resumed = trainers.our_outcome(name, folder, tmp_path, use_cpu=False, resume=str(tmp_path / "checkpoint-2"))
    trainers.assert_close(resumed | {"gathered": expected["gathered"]}, expected)
