"""Classification of sounds and of video clips."""

import torch
from torch import nn

from headrace.errors import HeadraceError
from headrace.loader.device import Tensors
from train.models.clips import OverFrames
from train.models.sizes import as_built
from train.models.sound import SoundCnn
from train.models.vision import SMALL_CNN, image_model, image_sides, timm_name
from train.objectives.classify import Classifier


class SoundClassifier(Classifier):
    """Its model takes N×T samples, and the number of real ones in each row."""

    def check_model(self) -> None:
        if self.config.name != SMALL_CNN or self.config.pretrained:
            raise HeadraceError(
                f"task={self.facts['task']} has only model=cnn, without pretrained weights. For another, give "
                "model._target_: a module that takes the samples and their lengths."
            )

    def build_model(self) -> nn.Module:
        return SoundCnn(self.num_outputs, rate=self.facts["sample_rate"], **self.config.args)

    def inputs(self, batch: Tensors) -> tuple[torch.Tensor, ...]:
        return batch["audio"], batch["audio_lengths"]

    def traceable(self, model: nn.Module, batch: Tensors) -> None:
        return None  # a trace would fix the length of the sounds


class ClipClassifier(Classifier):
    """Its model takes normalised floats, N×T×3×H×W."""

    def check_model(self) -> None:
        if timm_name(self.config.name) is None:
            raise HeadraceError(
                f"task={self.facts['task']} runs cnn or a timm model on each frame, and model={self.config.name} is "
                "neither. For another, give model._target_: a module that takes N×T×3×H×W floats."
            )
        super().check_model()

    def build_model(self) -> nn.Module:
        backbone = image_model(self.config, self.facts, 0)
        return OverFrames(backbone, self.num_outputs, image_sides(as_built(self.facts)))

    def inputs(self, batch: Tensors) -> tuple[torch.Tensor, ...]:
        clips = batch["video"]
        return (self.normalised(clips.flatten(0, 1)).unflatten(0, clips.shape[:2]),)
