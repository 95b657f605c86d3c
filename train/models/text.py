"""Text models: a small transformer, or any of Hugging Face's."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from headrace.config.extras import require
from headrace.errors import HeadraceError
from train.models.hub import from_hub
from train.models.sizes import as_built

SMALL_TRANSFORMER = "transformer"
_HEADS = 4


class Encoder(nn.Module):
    """A small pre-norm transformer with learned positions. It maps N×L token ids to N×L×`width` states."""

    def __init__(
        self, vocab_size: int, max_length: int, width: int = 96, layers: int = 2, dropout: float = 0.1
    ) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(max_length, width)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)
        options = {"dim_feedforward": 2 * width, "dropout": dropout, "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(width, _HEADS, **options) for _ in range(layers))  # type: ignore[arg-type]
        self.norm = nn.LayerNorm(width)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        ignored = attention_mask == 0
        ignored = ignored & ~ignored.all(dim=1, keepdim=True)  # attending to nothing gives NaN
        hidden = self.tokens(input_ids) + self.positions.weight[: input_ids.shape[1]]
        for layer in self.layers:
            hidden = layer(hidden, src_key_padding_mask=ignored)
        return self.norm(hidden)


class MeanClassifier(nn.Module):
    """Classifies a text from the mean of its tokens' states, padding left out."""

    def __init__(self, encoder: Encoder, num_classes: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.tokens.embedding_dim, num_classes)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        weights = attention_mask[:, :, None].float()
        return self.head((self.encoder(input_ids, attention_mask) * weights).sum(1) / weights.sum(1).clamp(min=1))


class TokenPredictor(nn.Module):
    """A masked language model whose head shares the token embeddings.

    It returns logits only for the positions that are true in the N×L mask `asked`, one row for each.
    """

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder, self.bias = encoder, nn.Parameter(torch.zeros(encoder.tokens.num_embeddings))

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, asked: torch.Tensor) -> torch.Tensor:
        hidden = self.encoder(input_ids, attention_mask)[asked]
        return nn.functional.linear(hidden, self.encoder.tokens.weight, self.bias)


class NextTokenPredictor(nn.Module):
    """A causal language model whose head shares the token embeddings. A token attends only to its own document."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
        places = torch.arange(input_ids.shape[1], device=input_ids.device)
        distances = places[:, None] - places
        unseen = (distances < 0) | (distances > position_ids[:, :, None])
        hidden = self.encoder.tokens(input_ids) + self.encoder.positions(position_ids)
        for layer in self.encoder.layers:
            hidden = layer(hidden, unseen.repeat_interleave(_HEADS, dim=0))
        return nn.functional.linear(self.encoder.norm(hidden), self.encoder.tokens.weight)


def check_text_model(name: str, facts: Mapping[str, Any]) -> None:
    """Raises if the model needs a package that is missing, or a vocabulary size that is unknown."""
    if name != SMALL_TRANSFORMER:
        require("transformers", f"model={name}")
    elif not facts["vocab_size"]:
        raise HeadraceError("A text model needs the size of the vocabulary. Set text.tokenizer or text.vocab_size.")


def text_model(
    kind: str, name: str, facts: Mapping[str, Any], *, pretrained: bool, num_classes: int = 0, **args: Any
) -> nn.Module:
    """Builds a model of a `kind` as transformers names them: SequenceClassification, MaskedLM or CausalLM."""
    classifies = kind == "SequenceClassification"
    if name == SMALL_TRANSFORMER:
        encoder = Encoder(facts["vocab_size"], as_built(facts)["max_length"], **args)
        if classifies:
            return MeanClassifier(encoder, num_classes)
        return TokenPredictor(encoder) if kind == "MaskedLM" else NextTokenPredictor(encoder)
    if classifies:
        args = {"num_labels": num_classes, "pad_token_id": facts["pad_id"] or 0} | args
    model: Any = from_hub(f"AutoModelFor{kind}", name, facts, pretrained=pretrained, **args)
    if (facts["vocab_size"] or 0) > model.config.vocab_size:
        raise HeadraceError(f"text.tokenizer has more tokens than model={name} knows. Set text.tokenizer={name}.")
    limit = getattr(model.config, "max_position_embeddings", None)
    if limit and facts["max_length"] > limit:
        raise HeadraceError(
            f"text.max_length={facts['max_length']} is more than model={name} takes. Set it to {limit} or less."
        )
    return model
