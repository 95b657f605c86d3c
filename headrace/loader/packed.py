"""Tells a model's attention where the documents of a packed batch begin and end."""

from typing import Any

import numpy as np
import torch

BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def document_boundaries(position_ids: Any, device: torch.device | None = None) -> dict[str, torch.Tensor]:
    """The arguments from which transformers' FlashAttention learns the documents of N×L `position_ids`.

    It reads `position_ids` themselves only if N is 1. The offsets count through all N sequences, end to end. The
    longest document's length stays on the CPU, where the kernel's caller reads it.
    """
    if torch.is_tensor(position_ids):
        position_ids, device = position_ids.numpy(force=True), device or position_ids.device
    begins = np.ones(position_ids.shape, bool)
    np.less_equal(position_ids[:, 1:], position_ids[:, :-1], out=begins[:, 1:])
    edges = np.append(np.flatnonzero(begins), begins.size).astype(np.int32)
    offsets, longest = torch.from_numpy(edges).to(device), torch.tensor(int(np.diff(edges).max()))
    return dict(zip(BOUNDARIES, (offsets, offsets, longest, longest), strict=True))


def missing_boundaries(batch: Any, device: torch.device) -> dict[str, torch.Tensor]:
    """Those of a packed batch, unless the user's code has given it its own, or has taken its positions away."""
    positions = batch.get("position_ids")
    if getattr(positions, "ndim", 0) != 2 or any(name in batch for name in BOUNDARIES):
        return {}
    return document_boundaries(positions, device)


@torch.no_grad()
def looks_across_documents(model: torch.nn.Module, tolerance: float = 0) -> bool:
    """Tries whether a second document's logits change with the first.

    `tolerance` is the share, of the change within one document, that may be put down to rounding.
    """
    device, modes = next(model.parameters()).device, {module: module.training for module in model.modules()}
    input_ids = torch.tensor([[0, 1], [1, 1]] * 2, device=device)
    position_ids = torch.tensor([[0, 0], [0, 0], [0, 1], [0, 1]], device=device)
    output = model.eval()(input_ids, position_ids=position_ids, **packing_options(model, position_ids))
    for module, mode in modes.items():
        module.training = mode
    last = (output[0] if isinstance(output, tuple) else getattr(output, "logits", output))[:, 1].float()
    if torch.allclose(last[0], last[1], rtol=1e-4, atol=1e-5):
        return False
    return bool((last[0] - last[1]).norm() > tolerance * (last[2] - last[3]).norm())


def packing_options(model: torch.nn.Module, position_ids: torch.Tensor) -> dict[str, Any]:
    """What a model of transformers needs beside `position_ids`, and nothing for any other. It must get no mask."""
    config = getattr(getattr(model, "module", model), "config", None)
    if not hasattr(config, "_attn_implementation"):
        return {}
    return {"use_cache": False, **(document_boundaries(position_ids) if uses_flash_attention(config) else {})}


def uses_flash_attention(config: Any) -> bool:
    return "flash" in (getattr(config, "_attn_implementation", None) or "")
