"""Runs the examples of docs/media.md."""

import re
import shlex
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import headrace
from headrace.config.compose import load_settings
from headrace.pipeline.describe import describe
from tests.support.media import moving, sound, video, wave
from tests.support.runs import launch_here, train_here
from tests.support.tables import ROOT, assert_same, encode, joined, pixels, write
from tests.unit.test_pack_streaming import pack_in_process, save_all
from train.workflows.predict import predict

PAGE = (ROOT / "docs/media.md").read_text()
EXAMPLES = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))
pytestmark = pytest.mark.slow


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
    exec(EXAMPLES[name], names := {"__name__": "__main__"})
    return names


def test_the_three_fields_feed_one_loader(monkeypatch):
    columns = {"audio": [sound(wave(0, 999))], "video": [video(moving(0, 20))], "slides": [[encode(pixels(0))] * 3]}
    write(Path("lessons/0.parquet"), {name: cells * 2 for name, cells in columns.items()})
    batch = run_example("lessons.py", monkeypatch, "data.path=lessons", "loader.batch_size=2")["batch"]
    assert [batch[name].shape for name in columns] == [(2, 32_000), (2, 8, 3, 112, 112), (6, 3, 64, 64)]


def test_a_loader_resumes_on_the_same_frames_and_samples_at_another_world_size():
    columns = {
        "video": [video(moving(number, 12), g=5) for number in range(8)],
        "audio": [sound(wave(number, 999), kind="FLAC") for number in range(8)],
    }
    write(Path("both/0.parquet"), columns)
    chosen = {"video": headrace.fields.Video(3, 2), "audio": headrace.fields.Audio(8000, 0.02)}
    pipe = headrace.load("data.path=both", "image_size=16", "loader.batch_size=4", "train.epochs=2", fields=chosen)
    expected = pipe.batch(1)  # which uses the decoders in the process that then forks
    with closing(pipe.loader(workers=1, normalize=False)) as loader:
        list(islice(loader, 1))
        state = loader.state_dict()
    halves = []
    for rank in range(2):
        with closing(pipe.loader(workers=1, normalize=False, rank=rank, world_size=2)) as loader:
            loader.load_state_dict(state)
            halves.append({name: own.numpy() for name, own in next(iter(loader)).items()})
    assert_same(joined(halves), expected)


def tiny_vision_language_model(folder):
    """Of SmolVLM's architecture, with its own processor."""
    import tokenizers
    import transformers

    special = ["<pad>", "<unk>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    vocabulary = {word: number for number, word in enumerate([*special, "user", "assistant", "what", "red", "none"])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", unk_token="<unk>")
    template = (
        "{% for message in messages %}{{ message.role }} {% for part in message.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}{% endfor %}"
    )
    sizes = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 16}}
    images = transformers.Idefics3ImageProcessor(**sizes)
    transformers.Idefics3Processor(images, tokenizer, image_seq_len=1, chat_template=template).save_pretrained(folder)
    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Idefics3Config(
        vision_config=small | {"image_size": 16, "patch_size": 8},
        text_config=small | {"model_type": "llama", "vocab_size": 64, "num_key_value_heads": 1, "pad_token_id": 0},
        image_token_id=vocabulary["<image>"],
        pad_token_id=0,
    )
    (model := transformers.Idefics3ForConditionalGeneration(config)).save_pretrained(folder)
    return model


def test_a_vision_language_model_trains_on_rows_of_none_or_several_images(monkeypatch):
    def chat(count):
        question = [*[{"type": "image"}] * count, {"type": "text", "text": "what"}]
        answer = [{"type": "text", "text": "red" if count else "none"}]
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    before, counts = tiny_vision_language_model("tiny"), [0, 0, 1, 0, 2, 3]
    images = [[{"bytes": encode(pixels(number)), "path": None} for number in range(count)] for count in counts]
    write(Path("chats/0.parquet"), {"images": images, "messages": list(map(chat, counts))})
    typed = "data.path=chats", "loader.batch_size=2", "shuffle.enabled=false"
    names = run_example("vision_language.py", monkeypatch, "tiny", *typed)
    assert (names["batch"]["input_ids"] == before.config.image_token_id).sum(dim=1).tolist() == [2, 3]
    patches = (own.model.vision_model.embeddings.patch_embedding.weight for own in (before, names["model"]))
    assert names["loss"].isfinite() and not torch.equal(*patches)


def commands(task):
    """The arguments of the manual's commands for a task: `pack`, `train` and `predict`."""
    block = next(own for own in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL) if f"task={task}" in own)
    return [shlex.split(line)[2:] for line in block.splitlines()]


def packed_trained_and_predicted(task, files, *overrides):
    packing, training, predicting = commands(task)
    settings = load_settings(packing)
    save_all(Path(settings.pack.source), files)
    pack_in_process(settings.pack.source, settings.pack.out)
    result = train_here(load_settings(training).run.dir, *training, *overrides)
    report = "\n".join(describe(load_settings([*training, *overrides])))
    predict(settings := load_settings([*predicting, "loader.batch_size=7"]), lambda event: None, launch_here)
    table = pq.read_table(settings.predict.out).to_pydict()
    hits = [path.startswith(f"{label}/") for path, label in zip(table["path"], table["prediction"], strict=True)]
    assert "Not ready" not in report and len(hits) == len(files)
    return result["val_accuracy"], np.mean(hits), report


def test_sounds_of_any_length_and_format_are_packed_learned_and_predicted():
    def tone(number):
        rate, kind = (8000, 22_050)[number % 2], ("WAV", "FLAC", "OGG")[number // 3 % 3]
        times = np.arange(rate // 10 + 20 * number) / rate
        return sound(np.sin(2 * np.pi * (400 + 700 * (number % 3) + number) * times) / 2, rate, kind)

    files = {f"pitch{number % 3}/{number}.wav": tone(number) for number in range(60)}
    typed = (
        "loader.batch_size=8",
        "train.epochs=10",
        "model.args.width=16",
        "task.samples.rate=6000",
        "optimizer.lr=0.01",
    )
    assert packed_trained_and_predicted("audio", files, *typed)[:2] == (1, 1)
    model, _ = headrace.load_model("runs/sounds/model.pt")
    samples = torch.from_numpy(wave(0, 901).T)
    padded = model(torch.nn.functional.pad(samples, (0, 777)), torch.tensor([901]))
    torch.testing.assert_close(padded, model(samples / 8), atol=1e-4, rtol=0)


def test_the_direction_of_a_movement_is_learned_from_videos_and_predicted():
    def clip(number):
        frames = np.zeros((6, 32, 32, 3), np.uint8)
        for place, frame in enumerate(frames):
            frame[:, (left := 2 + 4 * place + number % 5) : left + 4] = 150 + number
        return video(list(frames[:: 1 if number % 2 else -1]))

    files = {f"{('left', 'right')[number % 2]}/{number}.mp4": clip(number) for number in range(48)}
    typed = "loader.batch_size=8", "train.epochs=8", "model.args.width=4", "image_size=16", "optimizer.lr=0.003"
    *accuracies, report = packed_trained_and_predicted(
        "video", files, *typed, "task.samples.stride=1", "task.samples.frames=5"
    )
    assert (accuracies, "A clip takes" in report) == ([1, 1], True)
