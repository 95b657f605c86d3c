import hydra
import pytest

from headrace import load
from headrace.config.compose import load_settings
from headrace.config.targets import instantiate
from headrace.errors import HeadraceError
from tests.support import configs
from tests.support.tables import ROOT, photos, write


@pytest.fixture(autouse=True)
def whole_way_through_hydra(monkeypatch):
    monkeypatch.setattr("headrace.config.compose.compose", hydra.compose)


@pytest.mark.parametrize(
    "typed",
    [
        ["image_size=8"],
        ["seed=3", "experiment=cifar10", "train.epochs=2", "optimizer=sgd", "optimizer.lr=0.5", "augment=none"],
        ["data.path=t", "task=raw", "data.keep=[a,b]", "shuffle={lanes: 2}", "fields.a._target_=headrace.fields.Label"],
    ],
)
def test_the_other_tests_shortcut_gives_the_same_settings(typed, monkeypatch):
    expected = load_settings(typed)
    monkeypatch.setattr("headrace.config.compose.compose", configs.compose)
    assert load_settings(typed) == load_settings(typed) == expected


@pytest.mark.parametrize(
    "path", sorted((ROOT / "conf").glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}={path.stem}"
)
def test_every_shipped_config_composes(path):
    assert load_settings([f"{path.parent.name}={path.stem}"]).task.name


def test_a_users_table_inherits_nothing_from_the_sample():
    settings = load_settings(["data.path=photos"])
    assert (settings.image_size, settings.data.val_path, settings.train.epochs) == (224, None, 10)
    assert settings.augment == load_settings(["augment=imagenet", "image_size=224"]).augment


@pytest.mark.parametrize(
    ("typed", "key", "value"),
    [
        ("data.path=/lake/year=2024/month=01", "data.path", "/lake/year=2024/month=01"),
        ("data.path=/my lake/데이터 (1)/*.parquet", "data.path", "/my lake/데이터 (1)/*.parquet"),
        ("data.path='/quoted/a=b'", "data.path", "/quoted/a=b"),
        ("data.path=s3://bucket/a,b/", "data.path", "s3://bucket/a,b"),
        ("data.filter=split = 'train'", "data.filter", "split = 'train'"),
        ("data.filter='a' = x AND y IN ('b', \"c\")", "data.filter", "'a' = x AND y IN ('b', \"c\")"),
        ("data.filter=\"split = 'train'\"", "data.filter", "split = 'train'"),
        ("data.columns.label=007", "data.columns", {"image": "image", "label": "007"}),
        ("data.keep=id", "data.keep", ("id",)),
        ("cache.memory_bytes=2GiB", "cache.memory_bytes", 2**31),
        ("shuffle.window_bytes=1e6", "shuffle.window_bytes", 10**6),
        ("storage.options.secret=0a/b+c=", "storage.options", {"secret": "0a/b+c="}),
        (
            "storage.options={anon: true, endpoint_url: http://a:9}",
            "storage.options",
            {"anon": True, "endpoint_url": "http://a:9"},
        ),
        ("+storage.options.client_kwargs.region_name=x", "storage.options", {"client_kwargs": {"region_name": "x"}}),
        ("model=resnet18.a1_in1k", "model.name", "resnet18.a1_in1k"),
        ("model.args.width=8", "model.args", {"width": 8}),
    ],
)
def test_values_are_accepted_as_typed(typed, key, value):
    section, name = key.split(".")
    found = getattr(getattr(load_settings([typed]), section), name)
    assert found.items() >= value.items() if key == "data.columns" else found == value


def test_paths_become_absolute_and_resolvers_are_resolved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = load_settings(["data.path=photos", "run.dir=runs/${seed}-${now:%Y}"])
    assert settings.data.path == f"{tmp_path}/photos"
    assert settings.run.dir.startswith(f"{tmp_path}/runs/0-20")


def test_users_add_configs_and_modules_with_a_config_dir(tmp_path, table):
    files = {
        "augment/mine.yaml": "- {_target_: albumentations.Resize, height: 5, width: 6}\n- _target_: own_steps.black",
        "augment/composed.yaml": "_target_: albumentations.Compose\ntransforms:\n- _target_: own_steps.black",
        "experiment/small.yaml": "# @package _global_\ndefaults:\n- override /augment: mine\nloader: {batch_size: 4}",
        "data/lake.yaml": f"path: {table}",
        "main.yaml": "defaults: [config, _self_]\nseed: 9",
        "own_steps.py": "def black(image):\n    return image * 0",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    images = load("data=lake", "+experiment=small", config_dir=tmp_path).batch(0)["image"]
    assert (images.shape, images.max()) == ((4, 5, 6, 3), 0)
    assert load("augment=composed", config_dir=tmp_path).batch(0)["image"].max() == 0
    assert load_settings([], config_dir=tmp_path, config_name="main").seed == 9


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("loader.batchsize=4", "no setting loader.batchsize. Did you mean loader.batch_size"),
        ("+loader.batchsize=4", "no setting loader.batchsize"),
        ("epochs=4", "Did you mean train.epochs"),
        ("augment=imagnet", "augment=imagnet has no config. Did you mean imagenet"),
        ("loader.batch_size=0", "loader.batch_size=0: should be greater than 0"),
        ("loader.actors=many", "loader.actors=many: should be a valid integer.*or be 'auto'"),
        ("cache.memory_bytes=lots", "cache.memory_bytes=lots is not a size"),
        ("cache.memory_bytes=1kB", "cache.memory_bytes=1000B cannot hold two shuffle windows"),
        ("data.keep=[id", "Cannot read the value of data.keep"),
        ("data.keep=[label]", "data.keep names label"),
        ("data.keep=[idd]", "data.keep: there is no column idd"),
        ("shuffle=false", "did you mean shuffle.enabled"),
        ("augment=null", "such as augment=none"),
        ("augment=coco", "only task=detect"),
        ("data.path=[]", "data.path"),
        ("data.image_shape=[8,8]", "must be .height,width,channels"),
        ("seed", "`seed` is not an override"),
        ("seed=${nothing}", "nothing"),
        ("data.path=/absent", "data.path=/absent does not exist"),
        ("data.val_path=/absent/*.parquet", r"data.val_path=/absent/\*.parquet holds no parquet file"),
        (
            "data.columns.image=img",
            "data.columns.image=img: there is no column img.*There are: label, id, image|Did you mean image",
        ),
        ("loader.batch_size=500", "more than the table's 120 rows.*drop_last=false"),
    ],
)
def test_a_mistake_names_the_setting_and_a_way_out(table, typed, message):
    with pytest.raises(HeadraceError, match=message):
        photos(table, typed)


def test_an_empty_table_and_a_file_without_the_label_are_refused(tmp_path):
    write(tmp_path / "a.parquet", {"image": [b""][:0], "label": [0][:0]})
    with pytest.raises(HeadraceError, match=r"data\.path=.* is an empty table"):
        photos(tmp_path)
    write(tmp_path / "a.parquet", {"image": [b""], "label": [0]})
    write(tmp_path / "b.parquet", {"image": [b""]})
    with pytest.raises(HeadraceError, match=r"label is in .*a\.parquet but not in .*b\.parquet"):
        photos(tmp_path)


@pytest.mark.parametrize("start", ["---\n", "# Our experiment.\n\n---\n", "\ufeff"])
def test_a_package_line_may_follow_a_document_marker_or_a_comment(tmp_path, start):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(f"{start}# @package _global_\nseed: 3\n", encoding="utf-8")
    assert load_settings(["experiment=mine"], config_dir=tmp_path).seed == 3


def scaled(sample, factor: float | None = None, year: str = ""):
    return sample


def test_an_argument_that_is_declared_a_number_is_one():
    target = {"_target_": f"{__name__}.scaled", "factor": "0.5", "year": "2024"}
    assert instantiate(target, "augment").keywords == {"factor": 0.5, "year": "2024"}
    with pytest.raises(HeadraceError, match="factor is true, but it takes a number"):
        instantiate(target | {"factor": True}, "augment")
    assert load_settings(["data.image_shape=['8','8','3']"]).data.image_shape == (8, 8, 3)
