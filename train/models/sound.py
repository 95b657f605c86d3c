"""A small model of sounds: convolutions along time, on a log-mel spectrogram."""

import torch
from torch import nn
from torch.nn import functional

_WINDOW_SECONDS, _HOP_SECONDS = 0.025, 0.010
_FLOOR = 1e-4  # of a band's power, as a share of the sound's mean. It keeps empty bands from drowning the others


def mel_filters(bands: int, bins: int, rate: int) -> torch.Tensor:
    """The bins×bands weights of triangular filters, evenly spaced on the mel scale."""
    mels = torch.log1p(torch.linspace(0, rate / 2, bins) / 700)
    centres, step = torch.linspace(0, mels[-1], bands + 2)[1:-1], mels[-1] / (bands + 1)
    return (1 - (mels[:, None] - centres).abs() / step).clamp(min=0)


class SoundCnn(nn.Module):
    """Maps N×T samples, and optionally how many of each row are real, to logits.

    A row's result depends neither on its padding, which differs from batch to batch, nor on its loudness.
    """

    window: torch.Tensor
    filters: torch.Tensor

    def __init__(self, num_classes: int, *, rate: int, width: int = 96, bands: int = 48, dropout: float = 0.1) -> None:
        super().__init__()
        size, self._hop = round(_WINDOW_SECONDS * rate), round(_HOP_SECONDS * rate)
        self.register_buffer("window", torch.hann_window(size), persistent=False)
        self.register_buffer("filters", mel_filters(bands, size // 2 + 1, rate), persistent=False)
        self.layers = nn.ModuleList(
            nn.Conv1d(inputs, width, 5, stride, 2) for inputs, stride in ((bands, 1), (width, 2), (width, 2))
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in self.layers)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(2 * width, num_classes))

    def _spectrogram(self, audio: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """N×frames×bands, and a mask of the real frames, N×frames×1. It is in float32, whose range the powers need."""
        with torch.autocast(audio.device.type, enabled=False):
            size = len(self.window)
            frames = functional.pad(audio.float(), (size // 2, size)).unfold(1, size, self._hop)
            is_real = (self._hop * torch.arange(frames.shape[1], device=audio.device) <= lengths[:, None])[..., None]
            power = torch.fft.rfft(frames * self.window).abs().square() @ self.filters * is_real
            mean = power.mean(dim=2, keepdim=True).sum(dim=1, keepdim=True) / is_real.sum(dim=1, keepdim=True)
            return torch.log10(power / mean.clamp(min=1e-20) + _FLOOR) / 2 + 1, is_real

    def forward(self, audio: torch.Tensor, lengths: torch.Tensor | None = None) -> torch.Tensor:
        if lengths is None:
            lengths = torch.full((len(audio),), audio.shape[1], device=audio.device)
        features, is_real = self._spectrogram(audio, lengths)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            features = functional.relu(norm(layer((features * is_real).mT).mT))
            is_real = is_real[:, :: layer.stride[0]]  # type: ignore[index]
        features = features * is_real
        return self.head(torch.cat([features.sum(dim=1) / is_real.sum(dim=1), features.amax(dim=1)], dim=1))
