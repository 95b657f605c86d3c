"""A saved model starts another: the same body, and the head by class name."""

import pytest
import torch
from torch import nn
from torchvision.models import detection

from headrace.config.training_settings import Model
from headrace.errors import HeadraceError
from train.models.heads import shared_classes
from train.models.vision import conv_block
from train.objectives.classify import Classifier
from train.objectives.contrastive import CaptionMatcher
from train.objectives.detect import Detector
from train.objectives.image_text import CatalogueClassifier
from train.objectives.mlm import MaskedLanguageModel
from train.objectives.multilabel import Tagger
from train.objectives.regress import Regressor
from train.objectives.segment import Segmenter
from train.objectives.text import TextClassifier
from train.rank.carry_over import starting_model

TASKS = {
    "classify": Classifier,
    "multilabel": Tagger,
    "segment": Segmenter,
    "detect": Detector,
    "regress": Regressor,
    "text": TextClassifier,
    "mlm": MaskedLanguageModel,
    "image_text": CatalogueClassifier,
    "clip": CaptionMatcher,
}
IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
TOKENS = torch.tensor([[1, 2, 3], [4, 5, 6]]), torch.ones(2, 3)


def objective(task, classes="", name=None, target=None, args=None, **facts):
    name = name or ("transformer" if task in ("text", "mlm") else "cnn")
    config = {"text": "transformer", "pretrained": False, "init_from": None, "freeze": ()}
    model = Model.model_validate(config | {"name": name, "_target_": target, "args": args or {}})
    usual = {"counters": [], "image_size": 32, "mean": [0] * 3, "std": [1] * 3, "vocab_size": 9, "max_length": 4}
    return TASKS[task](model, usual | {"task": task, "classes": list(classes)} | facts)


def started(before, now):
    """The model of one objective, and that of another which starts from it."""
    old = before.create_model()
    return old.eval(), starting_model(now, {"model": old.state_dict(), **before.description()}).eval()


def scores(task, model):
    """The class is the second axis."""
    if task == "detect":
        return model.head.classification_head([model.backbone(IMAGES)])[..., 1:].transpose(1, 2)
    return model(*{"text": TOKENS, "image_text": (IMAGES, *TOKENS)}.get(task, [IMAGES]))


@pytest.mark.parametrize("classes", ["cab", "ca", "xabc", "bcx", "xyz"])
@pytest.mark.parametrize("task", ["classify", "multilabel", "segment", "detect", "text", "image_text"])
def test_a_class_keeps_its_scores_and_takes_no_others(task, classes):
    old, new = (scores(task, model) for model in started(objective(task, "abc"), objective(task, classes)))
    for number, name in enumerate(classes):
        same = [own for n, own in enumerate("abc") if torch.allclose(new[:, number], old[:, n], rtol=0, atol=1e-6)]
        assert same == [own for own in "abc" if own == name]


def with_anchors(num_classes, kind):
    backbone = nn.Sequential(*conv_block(3, 4))
    backbone.out_channels = 4
    anchors = detection.anchor_utils.AnchorGenerator(((8, 16),), ((1.0,),))
    if kind == "retina":
        return detection.RetinaNet(backbone, num_classes + 1, anchor_generator=anchors)
    return detection.FasterRCNN(backbone, num_classes + 1, rpn_anchor_generator=anchors)


def detectors(kind):
    own = {"target": f"{__name__}.with_anchors", "args": {"kind": kind}}
    return started(objective("detect", "abc", **own), objective("detect", "ca", **own))


def test_a_detector_keeps_a_classes_rows_for_every_anchor():
    old, new = (model.head.classification_head([model.backbone(IMAGES)]) for model in detectors("retina"))
    torch.testing.assert_close(new, old[..., [0, 3, 1]])


def test_a_detector_keeps_a_classes_own_boxes():
    features = torch.rand(1, 1024)
    (old_scores, old_boxes), (new_scores, new_boxes) = (m.roi_heads.box_predictor(features) for m in detectors("rcnn"))
    torch.testing.assert_close(new_scores, old_scores[:, [0, 3, 1]])
    torch.testing.assert_close(new_boxes.view(3, 4), old_boxes.view(4, 4)[[0, 3, 1]])


def test_the_head_of_a_model_that_takes_no_num_classes_is_found_or_the_run_stops():
    def own(classes, outputs):
        return objective(
            "classify", classes, target="torch.nn.Linear", args={"in_features": 5, "out_features": outputs}
        )

    old, new = started(own("abc", 3), own("ca", 2))
    assert torch.equal(new.weight, old.weight[[2, 0]]) and torch.equal(new.bias, old.bias[[2, 0]])
    with pytest.raises(HeadraceError, match="no layer with an output for each class"):
        started(own("ab", 7), own("ba", 7))


@pytest.mark.parametrize(
    ("before", "now", "body"),
    [
        (("mlm",), ("text", "ab"), "encoder.tokens.weight"),
        (("image_text", "ab"), ("clip",), "image.0.weight"),
        (("clip",), ("image_text", "ab"), "text.encoder.tokens.weight"),
    ],
)
def test_a_body_starts_another_task(before, now, body):
    old, new = started(objective(*before), objective(*now))
    assert torch.equal(old.get_parameter(body), new.get_parameter(body))


def test_a_classifiers_head_is_not_a_regressors():
    old, new = started(objective("classify", "ab"), objective("regress", label_mean=[0, 0], label_std=[1, 1]))
    assert torch.equal(old[0].weight, new[0].weight) and not torch.equal(old[-1].weight, new[-1].weight)


def test_longer_texts_keep_the_positions_that_were_trained():
    old, new = started(objective("text", "ab"), objective("text", "ab", max_length=8))
    torch.testing.assert_close(scores("text", new), scores("text", old))


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ({"args": {"layers": 3}}, {"args": {"layers": 4}}),
        ({"args": {"layers": 4}}, {"args": {"layers": 3}}),
        ({}, {"vocab_size": 10}),
    ],
)
@pytest.mark.parametrize("task", ["text", "mlm"])
def test_another_architecture_is_refused(task, before, now):
    with pytest.raises(HeadraceError, match=r"model\.init_from holds another architecture"):
        started(objective(task, "ab" * (task == "text"), **before), objective("text", "ab", **now))


def test_another_architecture_with_the_same_tensors_is_refused():
    before = objective("classify", "ab", "mobilenetv3_small_075")
    started(before, objective("classify", "ab", "timm/mobilenetv3_small_075.lamb_in1k"))
    with pytest.raises(HeadraceError, match="another architecture"):
        started(before, objective("classify", "ab", "tf_mobilenetv3_small_075"))


@pytest.mark.parametrize(
    ("before", "now", "label_type", "shared"),
    [
        ([0, 1], ["dog", "cat"], "int64", {0: 0, 1: 1}),
        ([0, 1], ["dog", "cat"], "string", {}),
        ([0, 1], [1, 0], "int64", {0: 1, 1: 0}),
        ([0, 1, 2], ["2", "x"], "string", {0: 2}),
        (["crane", "crane", "cat"], ["cat", "crane"], "string", {0: 2}),
    ],
)
def test_numbers_stand_for_names_only_where_the_table_stores_numbers(before, now, label_type, shared):
    assert shared_classes({"classes": before}, {"classes": now, "label_type": label_type}) == shared
