"""Several views of an image, several labels, numbers as labels, and two images in one."""

import numpy as np
import pytest
from scipy import stats
from torchvision.transforms import v2

import headrace
from headrace.errors import HeadraceError
from headrace.kernel import jpeg, library
from headrace.order.draws import beta, derive
from tests.support.tables import assert_same, difference, encode, epoch, joined, photo_table, photos, pixels, write


def labelled(tmp_path, labels, task, *overrides):
    path = write(tmp_path / "t.parquet", {"image": [encode(pixels(0))] * len(labels), "label": labels})
    return photos(path, f"task={task}", f"loader.batch_size={len(labels)}", "shuffle.enabled=false", *overrides)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    "lists",
    [
        [[v2.CenterCrop((150, 101)), v2.Resize((30, 20))], [v2.CenterCrop((61, 280)), v2.Resize((12, 60))]],
        [[v2.Resize(60), v2.CenterCrop((30, 20))], [v2.Resize((52, 70)), v2.RandomHorizontalFlip(1)]],
    ],
)
def test_views_have_their_own_sizes_and_show_their_own_regions(tmp_path, kind, lists, monkeypatch):
    file = encode(pixels(1, 203, 301), kind)
    path = write(tmp_path / "t.parquet", {"image": [file] * 8, "label": [0] * 8})
    decodes, render = [], jpeg.render
    monkeypatch.setattr(jpeg, "render", lambda files, *a, **k: decodes.extend(files.lengths) or render(files, *a, **k))
    batch = headrace.load(f"data.path={path}", "loader.batch_size=8", task="contrastive", views=lists).batch(0)
    assert decodes.count(len(file)) == (8 if kind == "JPEG" and library.find() else 0)
    for name, own in zip(("view_0", "view_1"), lists, strict=True):
        alone = headrace.load(f"data.path={path}", "loader.batch_size=8", augment=own).batch(0)["image"]
        assert difference(batch[name], alone) <= (2 if kind == "JPEG" else 0)


def test_views_are_drawn_apart_the_same_at_any_world_size_and_normalised_by_the_loader(tmp_path):
    table = photo_table(tmp_path, broken={3: b"junk", 9: encode(pixels(9))[:-200]})
    pipe = photos(table, "task=contrastive", "views=3", "data.max_bad_rows=2", "loader.batch_size=120")
    batch = pipe.batch(0)
    assert_same(batch, joined(pipe.batch(0, rank, 8) for rank in range(8)))
    assert len({image.tobytes() for n in range(3) for image in batch[f"view_{n}"]}) >= 3 * 118
    assert not {3, 9} & set(batch["row_id"])
    assert next(iter(pipe.loader()))["view_2"].shape == (120, 3, 16, 16)


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        ([["b", "a"], [], ["c", "c"]], ["a", "b", "c"], [[1, 1, 0], [0, 0, 0], [0, 0, 1]]),
        ([[0, 2], [1]], [0, 1, 2], [[1, 0, 1], [0, 1, 0]]),
        ([[0, 1], [1]], [0, 1], [[1, 1], [0, 1]]),
        ([[0, 1, 1], [1, 0, 0]], [0, 1, 2], [[0, 1, 1], [1, 0, 0]]),
        ([[True, False], [False, True]], [0, 1], [[1, 0], [0, 1]]),
    ],
)
def test_multilabel_takes_lists_of_classes_or_of_flags(tmp_path, labels, classes, expected):
    pipe = labelled(tmp_path, labels, "multilabel")
    assert (pipe.batch(0)["label"].tolist(), pipe.classes) == (expected, classes)


@pytest.mark.parametrize("labels", [[0.5, -3], [7, 9], [[1.5, 2], [3, 4]]])
def test_regress_keeps_the_tables_numbers(tmp_path, labels):
    assert labelled(tmp_path, labels, "regress").batch(0)["label"].tolist() == labels


@pytest.mark.parametrize(
    ("task", "labels", "reason"),
    [
        ("multilabel", [["a"], None], "has no label"),
        ("multilabel", [["a"], [None]], "is null"),
        ("multilabel", [[0, 0, 1], [1], [1, 1, 1]], "not 3 flags"),
        ("regress", [1.0, None], "not a finite number"),
        ("regress", [1.0, 1e300], "not a finite number"),
        ("regress", [[1.0, 2], [1.0], [3.0, 4]], "not 2 finite numbers"),
    ],
)
def test_an_unusable_label_is_a_bad_row(tmp_path, task, labels, reason):
    with pytest.raises(HeadraceError, match=f"Bad row 1 .*{reason}"):
        labelled(tmp_path, labels, task).batch(0)


@pytest.mark.parametrize("alpha", [0.01, 0.2, 0.5, 0.51, 1, 8])
def test_beta_draws_have_their_distribution(alpha):
    draws = beta(derive("test", np.arange(20_000)), alpha)
    edges = np.array([1e-6, 0.01, 0.2, 0.4, 0.5, 0.7, 0.99])
    np.testing.assert_allclose((draws[:, None] < edges).mean(axis=0), stats.beta.cdf(edges, alpha, alpha), atol=0.012)


@pytest.mark.parametrize("mix", ["batch_mix.mixup=0.8", "batch_mix.cutmix=1"])
def test_mix_weight_is_the_share_of_the_image_that_has_mix_label(tmp_path, mix):
    images = [encode(np.full((16, 16, 3), 25 * (n % 10), np.uint8), "PNG") for n in range(64)]
    path, other = (write(tmp_path / f"{name}.parquet", {"image": images, "label": np.arange(64) % 10}) for name in "tv")
    pipe = photos(path, mix, f"data.val_path={other}")
    rows = epoch(pipe)
    weights = rows["mix_weight"]
    expected = 25 * ((1 - weights) * rows["label"] + weights * rows["mix_label"])
    np.testing.assert_allclose(rows["image"].mean(axis=(1, 2, 3)), expected, atol=0.51)
    assert weights.dtype == np.float32 and weights.std() > 0.1
    assert "mix_label" not in pipe.validation.batch(0)


@pytest.mark.parametrize("world_size", [2, 4, 12])
def test_mixed_batches_are_the_same_at_any_world_size_through_bad_rows_and_the_tail(tmp_path, world_size):
    table = photo_table(tmp_path, 41, broken={5: b"junk", 22: None})
    mix = ["batch_mix.mixup=1", "batch_mix.cutmix=1", "batch_mix.probability=0.8", "data.max_bad_rows=2"]
    pipe = photos(table, *mix, "loader.batch_size=12", "loader.drop_last=false")
    for step in range(2 * pipe.steps_per_epoch):
        assert_same(pipe.batch(step), joined(pipe.batch(step, rank, world_size) for rank in range(world_size)))
    for step, batch in enumerate(pipe.loader(normalize=False, rank=1, world_size=world_size, pad=True)):
        assert_same({name: tensor.numpy() for name, tensor in batch.items()}, pipe.batch(step, 1, world_size))


def test_cutmix_moves_a_masks_pixels_with_its_images(tmp_path):
    images = [encode(np.full((16, 16, 3), 20 * n, np.uint8), "PNG") for n in range(12)]
    masks = [encode(np.full((16, 16), n, np.uint8), "PNG") for n in range(12)]
    path = write(tmp_path / "t.parquet", {"image": images, "mask": masks})
    typed = ["task=segment", "augment=none", "loader.batch_size=12"]
    pipe = photos(path, *typed, "batch_mix.cutmix=1")
    batch = pipe.batch(0)
    assert np.array_equal(batch["image"][..., 0], 20 * batch["mask"])
    assert sum(len(np.unique(mask)) == 2 for mask in batch["mask"]) > 6
    assert_same(batch, joined(pipe.batch(0, rank, 4) for rank in range(4)))
    with pytest.raises(HeadraceError, match=r"Use batch_mix\.cutmix"):
        photos(path, *typed, "batch_mix.mixup=1")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["batch_mix.mixup=1", "loader.batch_size=7"], "must be even"),
        (["batch_mix.mixup=1", "task=contrastive"], "cannot act on task=contrastive"),
        (["batch_mix.cutmix=1", "loader.decode=device"], "needs the pixels"),
        (["views=3"], "views has no effect"),
        (["task=contrastive", "views=1"], "2 or more"),
        (["task=regress", "sampling.balance=true"], "has no classes"),
        (["task=multilabel"], "not a list of labels"),
        (["image_size=[1,2,3]"], r"or \[height,width\]"),
    ],
)
def test_what_cannot_act_is_refused(table, overrides, message):
    with pytest.raises(HeadraceError, match=message):
        photos(table, *overrides)


def test_regress_keeps_the_whole_image_in_both_splits(tmp_path):
    image = np.zeros((16, 48, 3), np.uint8)
    image[:, :6], image[:, -6:] = 255, 100
    path = write(tmp_path / "t.parquet", {"image": [encode(image, "PNG")] * 40, "label": np.arange(40.0)})
    pipe = photos(path, "task=regress", "data.val_fraction=0.3")
    for split in (pipe, pipe.validation):
        assert (epoch(split)["image"][:, 0, [0, -1], 0] == [255, 100]).all()
