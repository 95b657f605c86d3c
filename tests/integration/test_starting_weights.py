"""A run that starts from published or saved weights gives them the inputs and the classes that they know."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import timm
import torch
import transformers
from PIL import Image

import headrace
from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from tests.support.runs import launch_here, train_here, weights
from tests.support.tables import encode, pixels, write
from tests.support.texts import WORDS, save_tokenizer, sentences
from train.state.run_dir import RunDir, _checksum
from train.workflows.evaluate import evaluate
from train.workflows.predict import predict

pytestmark = pytest.mark.usefixtures("empty_working_directory")

UNTRAINED = ["loader.batch_size=4", "train.max_steps=1", "optimizer.lr=0"]
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
VIT = ["model=./vit", "model.pretrained=true"]
IMAGENET_STD = [0.229, 0.224, 0.225]


def photos(*labels):
    """The settings of one step that changes no weight, on a table of these labels."""
    labels = labels or ("cat", "dog")
    columns = {"image": [encode(pixels(n, 16, 16), "PNG") for n in range(12)], "label": [*labels * 12][:12]}
    if not (path := Path(f"{'-'.join(map(str, labels))}.parquet")).exists():
        write(path, columns)
    return [f"data.path={path}", "image_size=16", "augment=none", *UNTRAINED]


def texts(tokenizer):
    path = write(Path("texts.parquet"), sentences(8))
    return [f"data.path={path}", "task=text", f"text.tokenizer={tokenizer}", *UNTRAINED]


def save_vit(labels=("cat", "dog"), **processing):
    config = transformers.ViTConfig(image_size=16, patch_size=8, id2label=dict(enumerate(labels)), **TINY)
    (model := transformers.ViTForImageClassification(config)).save_pretrained("vit")
    processor = {"image_processor_type": "ViTImageProcessor", "size": 16} | processing
    Path("vit/preprocessor_config.json").write_text(json.dumps(processor))
    return model.eval()


def saved_std(run):
    return torch.load(f"{run}/model.pt")["std"]


def scored(*overrides):
    settings = load_settings(overrides)
    return evaluate(settings, RunDir(settings), launch_here)


def predicted(*overrides, out="out"):
    predict(load_settings([f"predict.out={out}", *overrides]), lambda event: None, launch_here)
    return pq.read_table(out).to_pydict()


@pytest.mark.parametrize(
    "processing",
    [{}, {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.9, 0.8, 0.7]}, {"do_normalize": False}, {"do_rescale": False}],
)
def test_a_pretrained_model_sees_what_its_own_processor_gives_it(processing):
    published, typed = save_vit(**processing), photos()
    found = train_here("run", *typed, *VIT, f"data.val_path={shutil.copy('cat-dog.parquet', 'val.parquet')}")
    images = [Image.fromarray(pixels(n, 16, 16)) for n in range(12)]
    inputs = transformers.AutoImageProcessor.from_pretrained("vit")(images, return_tensors="pt")
    expected = published(**inputs, labels=torch.tensor([0, 1] * 6))
    torch.testing.assert_close(
        headrace.load_model("run/model.pt").preprocess(images), inputs["pixel_values"], atol=1e-5, rtol=1e-5
    )
    again = ["model.init_from=run/model.pt", typed[0]]
    assert [found["val_loss"], scored(*again)["val_loss"]] == pytest.approx([expected.loss.item()] * 2, abs=1e-5)
    assert predicted(*again)["score"] == pytest.approx(expected.logits.softmax(1).amax(1).tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("augment", "std"),
    [
        ("randaugment", [0.5] * 3),
        ("[{_target_: torchvision.transforms.v2.ToTensor}]", [0.5] * 3),
        ("[{_target_: albumentations.Normalize}]", IMAGENET_STD),
        ("[{_target_: timm.data.create_transform, input_size: 16, std: [1, 1, 1]}]", [1] * 3),
    ],
)
def test_only_a_normalize_that_the_user_chose_wins(augment, std):
    save_vit()
    train_here("run", *(own for own in photos() if own != "augment=none"), *VIT, f"augment={augment}")
    assert saved_std("run") == pytest.approx(std)


def test_a_model_of_timms_brings_its_normalisation_and_its_classes():
    published = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay={"std": (0.3,) * 3})
    timm.models._hub.save_for_hf(published, "net", {"label_names": ["dog", "eel", "cat"]}, safe_serialization=True)
    train_here("run", *photos(), "model.name=local-dir:net", "model.pretrained=true")
    assert saved_std("run") == [0.3] * 3
    assert torch.equal(weights(Path("run"))["fc.weight"], published.fc.weight[[2, 0]])


def test_a_saved_model_brings_its_normalisation_and_a_resume_keeps_it_without_the_file():
    save_vit()
    train_here("first", *photos(), *VIT)
    typed = [*photos(), "model=./vit", "model.init_from=first/model.pt"]
    train_here("second", *typed)
    shutil.rmtree("first")
    assert train_here("second", *typed, "train.max_steps=2")["resumed_from_step"] == 1
    assert saved_std("second") == [0.5] * 3


def test_a_run_whose_recipe_has_no_start_keeps_the_normalisation_of_its_augment():
    save_vit()
    train_here("run", *photos(), *VIT)
    record = json.loads(Path("run/run.json").read_text())
    del record["recipe"]["the start"], record["checksum"]
    Path("run/run.json").write_text(json.dumps(record | {"checksum": _checksum(record)}))
    with pytest.raises(HeadraceError, match=r"began with model\.pretrained=true"):
        train_here("run", *photos(), "model=./vit")
    train_here("run", *photos(), *VIT, "train.max_steps=2")
    assert saved_std("run") == pytest.approx(IMAGENET_STD)


@pytest.mark.parametrize(
    ("published", "table", "rows"),
    [
        (["dog", "cat"], ["cat", "dog"], [1, 0]),
        (["DOG", "eel", "CAT"], ["cat", "dog"], [2, 0]),
        (["dog", "cat"], ["ant", "cat", "dog"], [None, 1, 0]),
        (["ant", "eel"], ["cat", "dog"], [None, None]),
        (["LABEL_0", "LABEL_1"], [0, 1], [0, 1]),
        (["LABEL_0", "LABEL_1", "LABEL_2"], [0, 1], [None, None]),
    ],
)
def test_a_published_head_is_matched_by_its_labels(published, table, rows):
    before = save_vit(published).classifier.weight.tolist()
    train_here("run", *photos(*table), *VIT)
    head = weights(Path("run"))["classifier.weight"].tolist()
    assert [before.index(row) if row in before else None for row in head] == rows


def test_a_saved_head_is_matched_by_class_name():
    train_here("first", *photos("cat", "dog"), "seed=1")
    train_here("second", *photos("bird", "cat"), "model.init_from=first/model.pt")
    first, second = weights(Path("first")), weights(Path("second"))
    assert torch.equal(first["0.weight"], second["0.weight"])
    assert [[torch.equal(new, old) for old in first["12.weight"]] for new in second["12.weight"]] == [
        [False, False],
        [True, False],
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.freeze=[0]"], r"at random values .* Set model\.pretrained=true"),
        (["model=./vit", "model.freeze=[vit]"], "at random values"),
        ([*VIT, "model.freeze=[classifier]"], r"such as classifier\.weight\. Narrow"),
        ([*VIT, "model.args.num_hidden_layers=2"], "published weights of .* have no"),
        (["model._target_=tests.support.user_code.linear_model", "model.pretrained=true"], "loads no weights"),
    ],
)
def test_weights_that_would_stay_random_stop_the_run(overrides, message):
    save_vit(["ant", "eel"])
    with pytest.raises(HeadraceError, match=message):
        train_here("run", *photos(), *overrides)


def test_a_resume_takes_no_other_start():
    typed = photos()
    for name, seed in {"a": 1, "b": 2}.items():
        train_here(name, *typed, f"seed={seed}")
    with pytest.raises(HeadraceError, match=r"Cannot start from model\.init_from.*no such file"):
        train_here("a", *typed, "seed=1", "model.init_from=b/model.pt")
    train_here("run", *typed, "model.init_from=a/model.pt")
    shutil.move("a/model.pt", "moved.pt")
    shutil.copy("b/model.pt", "a/model.pt")
    with pytest.raises(HeadraceError, match="the file that was then at"):
        train_here("run", *typed, "model.init_from=a/model.pt")
    for step, start in enumerate(["moved.pt", "null"], 1):
        found = train_here("run", *typed, f"model.init_from={start}", f"train.max_steps={step + 1}")
        assert found["resumed_from_step"] == step


def test_a_text_model_keeps_its_tokenizer():
    transformers.BertModel(transformers.BertConfig(vocab_size=45, **TINY)).save_pretrained("bert")
    own, other, bert = save_tokenizer("bert"), save_tokenizer("other", WORDS[::-1]), "model=./bert"
    with pytest.raises(HeadraceError, match="another vocabulary than the pretrained"):
        train_here("run", *texts(other), bert, "model.pretrained=true")
    train_here("run", *texts(shutil.copytree(own, "copy")), bert, "model.pretrained=true")
    start = "model.init_from=run/model.pt"
    assert scored(start, *texts(own)[:3])["val_rows"] == 8
    save_tokenizer("copy", WORDS[::-1])
    for use in (
        lambda: train_here("next", *texts(other), bert, start),
        lambda: scored(start, *texts(other)[:3]),
        lambda: headrace.load_model("run/model.pt"),
    ):
        with pytest.raises(HeadraceError, match=r"another vocabulary than model\.init_from"):
            use()


def test_a_saved_model_is_not_scored_at_a_size_or_length_that_was_not_asked_for():
    train_here("images", *photos())
    with pytest.raises(HeadraceError, match="image_size=32 belongs to training"):
        scored("model.init_from=images/model.pt", photos()[0], "image_size=32")
    typed = texts(save_tokenizer("tokenizer"))
    train_here("text", *typed, "text.max_length=16")
    start = ["model.init_from=text/model.pt", typed[0]]
    assert scored(*start, "text.max_length=3")["val_loss"] != scored(*start)["val_loss"]
    with pytest.raises(HeadraceError, match="more than the 16 tokens"):
        scored(*start, "text.max_length=32")


def test_the_sample_is_predicted_only_by_its_own_model_or_when_asked_for():
    train_here("own", *photos())
    with pytest.raises(HeadraceError, match=r"Give the table .* data\.path"):
        predicted("model.init_from=own/model.pt")
    train_here("sample", *UNTRAINED, "data.val_path=null", "model.args.width=2")
    few = "data.filter=label = 'bag'"
    asked = predicted("model.init_from=own/model.pt", "data=sample", few)
    unasked = predicted("model.init_from=sample/model.pt", few, out="more")
    assert np.array_equal(asked["source_row"], unasked["source_row"])
