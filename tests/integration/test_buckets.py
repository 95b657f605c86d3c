"""Trains with buckets, and runs the examples of docs/buckets.md."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from headrace.config.compose import load_settings
from headrace.lake.storage import Storage
from headrace.pipeline.describe import describe
from headrace.pipeline.pipeline import build_pipeline
from tests.support.media import sound, wave
from tests.support.runs import same_weights, train_here, weights
from tests.support.tables import REAL_FILES, ROOT, encode, needs_real_files, pixels, write
from train.workflows.loading import open_for_table

EXAMPLES = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", (ROOT / "docs/buckets.md").read_text(), re.DOTALL))
pytestmark = pytest.mark.slow


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", [name, *arguments])
    exec(EXAMPLES[name], names := {"__name__": "__main__"})
    return names


def captions():
    sides = [(60, 40), (40, 40), (40, 70)]
    images = [encode(pixels(n, *sides[n % 3])) for n in range(24)]
    columns = {"image": images, "caption": ["tall", "square", "wide"] * 8, "label": [n % 2 for n in range(24)]}
    return f"data.path={write(Path('captions/0.parquet'), columns, 5)}"


def test_captions_come_at_their_own_aspect_ratio(monkeypatch, capsys):
    run_example("captions.py", monkeypatch, captions())
    expected = ["0 (8, 3, 320, 192) tall", "1 (8, 3, 256, 256) square", "2 (8, 3, 192, 320) wide"]
    assert sorted(capsys.readouterr().out.splitlines()) == expected


def tiny_whisper(folder):
    import transformers

    special = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    vocabulary = {token: number for number, token in enumerate(["a", "b", *special])}
    tokenizer = transformers.WhisperTokenizer(
        vocabulary, [], pad_token=special[0], additional_special_tokens=special[1:]
    )
    transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(), tokenizer).save_pretrained(folder)
    halves = {
        f"{half}_{size}": 1 for half in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")
    }
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 2) | {"decoder_start_token_id": 3}
    config = transformers.WhisperConfig(vocab_size=7, d_model=4, begin_suppress_tokens=None, **halves, **ids)
    (model := transformers.WhisperForConditionalGeneration(config)).save_pretrained(folder)
    return model


def test_whisper_trains_on_batches_of_like_duration(monkeypatch):
    before, seconds = tiny_whisper("tiny"), [1, 16, 2, 20, 3]
    columns = {"audio": [sound(wave(n, 1000 * n), 1000) for n in seconds], "text": ["a" * n for n in seconds]}
    names = run_example("speech.py", monkeypatch, "tiny", f"data.path={write(Path('speech/0.parquet'), columns)}")
    letters = [sorted((batch["labels"] == 0).sum(1).tolist()) for batch in names["pipe"].loader(workers=1)]
    assert sorted(letters) == [[1, 2, 3], [16, 20]] and names["batch"]["labels"][0, 0] == 4
    assert not torch.equal(before.model.encoder.conv1.weight, names["model"].model.encoder.conv1.weight)


def test_a_transformer_trains_on_every_size_and_resumes_to_the_same_weights():
    typed = [captions(), "model=vit_tiny_patch16_224", "model.args.depth=1", "image_size=32", "data.val_fraction=0.25"]
    typed += ["buckets={by: aspect, edges: [0.8, 1.2], image_size: [[48, 32], 32, [32, 48]], batch_size: [2, 4, 2]}"]
    whole = train_here("whole", *typed, "train.epochs=2", "train.accumulate=2")
    train_here("paused", *typed, "train.epochs=2", "train.accumulate=2", "train.max_steps=3")
    train_here("paused", *typed, "train.epochs=2", "train.accumulate=2")
    assert same_weights(Path("whole"), Path("paused")) and whole["val_rows"] + whole["rows"]["in_each_epoch"] == 24


@pytest.mark.parametrize("more", [[], ["val_augment=[{_target_: torchvision.transforms.v2.Resize, size: [224, 224]}]"]])
def test_a_saved_model_takes_images_at_a_size_on_which_it_trained(more):
    typed = [captions(), "buckets={by: aspect, edges: [0.8, 1.2], image_size: [[32, 16], 24, [16, 32]]}", *more]
    train_here("run", *typed, "data.val_fraction=0.25", "train.max_steps=1")
    settings = load_settings([captions(), "model.init_from=run/model.pt"])
    settings, _ = open_for_table(settings, Storage(settings.storage, settings.cache))
    assert build_pipeline(settings, epochs=1).batch(0)["image"].shape[1:] == (24, 24, 3)


def test_accumulated_steps_count_by_their_rows():
    columns = {"text": [[1 + n % 5, 2] for n in range(8)], "label": [0, 1] * 4, "kind": [0] * 6 + [1] * 2}
    typed = [f"data.path={write(Path('t/0.parquet'), columns)}", "task=text", "text.vocab_size=9", "train.epochs=1"]
    typed += ["model.args.dropout=0", "optimizer=sgd", "schedule=constant"]
    train_here("one", *typed, "loader.batch_size=8")
    train_here("two", *typed, "buckets.by=kind", "buckets.batch_size=[6,4]", "train.accumulate=2")
    torch.testing.assert_close(weights(Path("two")), weights(Path("one")))


@needs_real_files
@pytest.mark.parametrize("edges", [[], [0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.6, 0.7, 0.9]])
def test_buckets_leave_little_padding_on_the_spoken_digits(edges):
    files = sorted((REAL_FILES / "audio").glob("*.wav"))
    columns = {"audio": [file.read_bytes() for file in files], "label": np.array([int(file.name[0]) for file in files])}
    typed = ["task=audio", f"data.path={write(Path('digits/0.parquet'), columns, 50)}"]
    report = "\n".join(describe(load_settings([*typed, "buckets.by=audio", f"buckets.edges={edges}"])))
    assert float(re.search(r"Padding: ([\d.]+)%", report)[1]) < 15
