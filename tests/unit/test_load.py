"""`headrace.load`: keywords, and transforms given as objects."""

import albumentations as A
import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import headrace
from headrace import HeadraceError
from tests.support.tables import assert_same, joined, photos
from tests.support.user_code import noise


@pytest.fixture
def load(table):
    return lambda *typed, **settings: headrace.load(*typed, data={"path": table}, loader={"batch_size": 8}, **settings)


def test_keywords_give_the_settings_that_overrides_give(table):
    by_keyword = headrace.load(
        "seed=3",
        image_size=16,
        augment="cifar",
        model="resnet18",
        data={"path": table, "keep": ["id"], "columns": {"text": "title"}},
        loader={"batch_size": 8},
        cache={"memory_bytes": "2GiB"},
        optimizer={"_target_": "torch.optim.RMSprop", "lr": 0.5},
        schedule={"warmup": 0},
    )
    overrides = ["seed=3", "augment=cifar", "model=resnet18", "data.keep=[id]", "data.columns.text=title"]
    overrides += ["cache.memory_bytes=2GiB", "optimizer={_target_: torch.optim.RMSprop, lr: 0.5}", "schedule.warmup=0"]
    assert by_keyword.settings == photos(table, *overrides).settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 4}, "Did you mean loader.batch_size"),
        ({"loader": {"batchsize": 4}}, "no setting loader.batchsize"),
        ({"loader": {"batch_size": 0}}, "loader.batch_size=0"),
        ({"loader": 4}, "loader=4"),
        ({"data": None}, "data"),
        ({"optimizer": 3}, "optimizer=3"),
        ({"snapshot": {"steps": [noise]}}, "only augment, val_augment, .* take objects"),
        ({"augment": [A.HorizontalFlip]}, "must list transform objects"),
        ({"augment": [3]}, "must list transform objects"),
        ({"augment": [A.Normalize(), A.HorizontalFlip()]}, "Normalize must close the list"),
        ({"augment": [A.Normalize(normalization="image")]}, "cannot take that `normalization`"),
    ],
)
def test_a_mistaken_keyword_is_named(settings, message):
    with pytest.raises(HeadraceError, match=message):
        headrace.load(**settings)


def test_a_list_of_overrides_is_refused_with_the_way_to_write_them():
    with pytest.raises(HeadraceError, match="each override as a string of its own"):
        headrace.load(["seed=1"])


@pytest.mark.parametrize("wrap", [list, A.Compose])
def test_albumentations_objects_give_the_batches_of_the_same_list_in_a_config(load, table, wrap):
    objects = [A.RandomResizedCrop((16, 16), scale=(0.3, 1)), A.HorizontalFlip(p=0.3), A.Blur(), A.Normalize(0.5, 0.2)]
    listed = (
        "augment=[{_target_: albumentations.RandomResizedCrop, size: [16, 16], scale: [0.3, 1]}, "
        "{_target_: albumentations.HorizontalFlip, p: 0.3}, {_target_: albumentations.Blur}, "
        "{_target_: albumentations.Normalize, mean: 0.5, std: 0.2}]"
    )
    pipe, expected = load(augment=wrap(objects)), photos(table, listed)
    assert_same(pipe.batch(5), expected.batch(5))
    assert pipe.split.samples.facts() == expected.split.samples.facts()


def test_an_object_keeps_the_arguments_that_the_fast_path_does_not_know(load):
    pipe = load(augment=[A.Resize(4, 4), A.CoarseDropout((1, 1), (4, 4), (4, 4), fill="random_uniform", p=1)])
    images = pipe.batch(0)["image"]
    assert (images == images[:, :1, :1]).all()
    assert len(np.unique(images[:, 0, 0], axis=0)) == 8


def test_functions_and_torchvision_objects_act_and_draw_by_sample(load):
    stored = load(augment=[]).batch(0)["image"]
    flipped = load(augment=[v2.RandomHorizontalFlip(p=1), lambda image: 255 - image]).batch(0)["image"]
    np.testing.assert_array_equal(flipped, 255 - stored[:, :, ::-1])
    pipe = load(augment=[v2.RandomResizedCrop(12), v2.RandAugment(), noise], val_augment=v2.CenterCrop(12))
    assert pipe.batch(0)["image"].shape == (8, 12, 12, 3)
    assert_same(joined(pipe.batch(0, rank, 4) for rank in range(4)), pipe.batch(0))


@pytest.mark.parametrize("wrap", [list, v2.Compose])
@pytest.mark.parametrize("closing", [[], [v2.Normalize([0.5, 0.4, 0.3], [0.2] * 3), v2.ToPureTensor()]])
def test_torchvisions_usual_list_gives_the_loader_the_tensors_that_it_would_make_itself(load, wrap, closing):
    usual = [v2.ToImage(), v2.CenterCrop(12), v2.ToDtype(torch.float32, scale=True), *closing]
    expected = torch.stack([v2.Compose(usual)(image.copy()) for image in load(augment=[]).batch(0)["image"]])
    torch.testing.assert_close(next(iter(load(augment=wrap(usual)).loader()))["image"], expected)


def test_a_state_is_refused_once_a_closures_value_has_changed(load):
    def scaled(factor, *overrides):
        return load(*overrides, augment=[lambda image: (image * factor).astype(np.uint8)]).loader()

    state = scaled(1).state_dict()
    scaled(1).load_state_dict(state)
    with pytest.raises(HeadraceError, match=r"lambda> \(object 1 in augment\) changed.*accept_changed_code"):
        scaled(0.5).load_state_dict(state)
    scaled(0.5, "run.accept_changed_code=true").load_state_dict(state)
