"""Learning without labels: each sample must pick its own other view, or its caption, out of the global batch."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from itertools import permutations
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import distributed, nn
from torch.nn import functional

from headrace.config.command_settings import Predict
from headrace.config.training_settings import Model
from headrace.errors import HeadraceError
from headrace.loader.device import Tensors
from train.models.hub import logits_of
from train.models.sizes import as_built
from train.models.vision import image_model
from train.objectives.base import as_column
from train.objectives.image_text import OnImagesAndTexts
from train.objectives.on_images import OnImages

EMBEDDING_WIDTH = 128
_MOST_SCALE = 100
_VALIDATION_CANDIDATES = 1024


class Projected(nn.Module):
    """Gives an image's features. Given several views, it gives for each the projection on which SimCLR trains."""

    def __init__(self, backbone: nn.Module, image_size: int | list[int]) -> None:
        super().__init__()
        with torch.no_grad():
            width = logits_of(backbone.eval()(torch.zeros(1, 3, *np.broadcast_to(image_size, 2)))).shape[1]
        self.backbone = backbone.train()
        self.projector = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, EMBEDDING_WIDTH))

    def forward(self, *views: torch.Tensor) -> torch.Tensor | list[torch.Tensor]:
        features = [logits_of(self.backbone(view)) for view in views]
        return [self.projector(own) for own in features] if len(views) > 1 else features[0]


class DualEncoder(nn.Module):
    """Gives the unit embeddings of images. Given texts too, it gives both, and the learned scale of products."""

    def __init__(self, image: nn.Module, text: nn.Module) -> None:
        super().__init__()
        self.image, self.text, self.log_scale = image, text, nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def encode_text(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return functional.normalize(logits_of(self.text(input_ids, attention_mask=attention_mask)).float())

    def forward(
        self, image: torch.Tensor, input_ids: torch.Tensor | None = None, attention_mask: torch.Tensor | None = None
    ) -> Any:
        images = functional.normalize(logits_of(self.image(image)).float())
        if input_ids is None or attention_mask is None:
            return images
        return images, self.encode_text(input_ids, attention_mask), self.log_scale.exp().clamp(max=_MOST_SCALE)


class _FromAllRanks(torch.autograd.Function):
    """Joins every rank's rows. Each rank gets back the gradients of its own, from the losses of all."""

    @staticmethod
    def forward(context: Any, rows: torch.Tensor) -> torch.Tensor:
        parts = [torch.empty_like(rows) for _ in range(distributed.get_world_size())]
        distributed.all_gather(parts, rows)
        return torch.cat(parts)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> torch.Tensor:
        distributed.all_reduce(total := gradients[0].clone(memory_format=torch.contiguous_format))
        return total.chunk(distributed.get_world_size())[distributed.get_rank()]


class Matcher(OnImages):
    """Trains by InfoNCE. Validation picks among up to 1,024 consecutive rows, whatever the batch and world size."""

    monitor = "accuracy"
    num_outputs = EMBEDDING_WIDTH
    own_view_competes = False

    @abstractmethod
    def embed(self, model: nn.Module, batch: Tensors) -> tuple[torch.Tensor, Any]:
        """Returns N×V×D unit vectors, one for each view, and the factor on their products."""

    def _matches(
        self, own: torch.Tensor, every: torch.Tensor, first: int, valid: torch.Tensor, scale: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's loss, and its share of right picks, over all ordered pairs of views.

        `every` is N×V×D, with `valid` for its rows. `own` is some of them, from row `first` on.
        """
        rows, losses, hits = first + torch.arange(len(own), device=own.device), [], []
        is_itself = rows[:, None] == torch.arange(len(every), device=own.device)
        for asking, answering in permutations(range(own.shape[1]), 2):
            scores = [(own[:, asking] @ every[:, answering].T * scale).masked_fill(~valid & ~is_itself, -torch.inf)]
            if self.own_view_competes:
                within_view = own[:, asking] @ every[:, asking].T * scale
                scores.append(within_view.masked_fill(~valid | is_itself, -torch.inf))
            joined = torch.cat(scores, dim=1).float()
            losses.append(functional.cross_entropy(joined, rows, reduction="none"))
            hits.append((joined.argmax(dim=1) == rows).float())
        return torch.stack(losses).mean(dim=0), torch.stack(hits).mean(dim=0)

    def loss(self, model: nn.Module, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        (own, scale), valid = self.embed(model, batch), batch["valid"]
        every, all_valid, first = own, valid, 0
        if distributed.is_initialized() and distributed.get_world_size() > 1:
            every, all_valid = _FromAllRanks.apply(own), _FromAllRanks.apply(valid.float()) > 0
            first = distributed.get_rank() * len(own)
        losses, _ = self._matches(own, every, first, all_valid, scale)
        return (losses * valid).sum(), valid.sum()

    def evaluate(self, model: nn.Module, batch: Tensors) -> dict[str, Any]:
        (own, scale), valid = self.embed(model, batch), batch["valid"]
        return {"embedded": [(batch["row_id"][valid].cpu().numpy(), own[valid].cpu().numpy(), float(scale))]}

    def metrics(self, sums: Mapping[str, Any]) -> dict[str, float]:
        row_ids, vectors, scales = zip(*sums["embedded"], strict=True)
        ordered = torch.from_numpy(np.concatenate(vectors))[torch.from_numpy(np.concatenate(row_ids)).argsort()]
        parts = ordered.tensor_split(max(1, math.ceil(len(ordered) / _VALIDATION_CANDIDATES)))
        results = [self._matches(part, part, 0, torch.ones(len(part)) > 0, scales[0]) for part in parts]
        loss, accuracy = (torch.cat(values).mean().item() for values in zip(*results, strict=True))
        return {"loss": loss, "accuracy": accuracy}

    def predict(self, model: nn.Module, batch: Tensors, options: Predict) -> dict[str, pa.Array]:
        return {"prediction": as_column(logits_of(model(self.normalised(batch["image"]))))}

    def show(self, model: nn.Module, batch: Tensors) -> tuple[Tensors, None]:
        return {}, None


class ViewMatcher(Matcher):
    """SimCLR. `model.name`, or a user's `model._target_`, gives an image's features, and a projector is added."""

    own_view_competes = True

    def __init__(self, model: Model, facts: Mapping[str, Any], temperature: float = 0.1) -> None:
        if not (isinstance(temperature, int | float) and temperature > 0):
            raise HeadraceError(f"task.objective.temperature={temperature} must be above 0.")
        self._temperature = temperature
        super().__init__(model, facts)

    def build_model(self) -> nn.Module:
        return image_model(self.config, self.facts, 0)

    def create_model(self) -> nn.Module:
        return Projected(super().create_model(), as_built(self.facts)["image_size"])

    def inputs(self, batch: Tensors) -> tuple[torch.Tensor, ...]:
        return tuple(self.normalised(batch[name]) for name in self.facts["views"])

    def traceable(self, model: nn.Module, batch: Tensors) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
        return model, self.inputs(batch)[:1]

    def embed(self, model: nn.Module, batch: Tensors) -> tuple[torch.Tensor, Any]:
        vectors = model(*self.inputs(batch))
        return functional.normalize(torch.stack(vectors, dim=1).float(), dim=2), 1 / self._temperature


class CaptionMatcher(OnImagesAndTexts, Matcher):
    """CLIP. A user's own model must act as `DualEncoder` does."""

    joined = DualEncoder

    def embed(self, model: nn.Module, batch: Tensors) -> tuple[torch.Tensor, Any]:
        images, texts, scale = model(*self.inputs(batch))
        return torch.stack([images, texts], dim=1), scale

    def predict(self, model: nn.Module, batch: Tensors, options: Predict) -> dict[str, pa.Array]:
        if "input_ids" not in batch:
            return super().predict(model, batch, options)
        images, texts, _ = model(*self.inputs(batch))
        return {"prediction": as_column(images), "text_embedding": as_column(texts)}
