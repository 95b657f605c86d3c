"""Runs the examples of docs/media.md."""

import re
from pathlib import Path

import pytest
import torch

from tests.support.media import moving, sound, video, wave
from tests.support.tables import ROOT, encode, pixels, write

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
