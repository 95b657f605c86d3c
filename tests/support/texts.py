"""A real tokenizer and tiny Hugging Face models, made on the spot."""

import numpy as np

WORDS = [f"w{number}" for number in range(40)]
PAD, UNK, CLS, SEP, MASK = range(5)


def save_tokenizer(folder, words=WORDS):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate([*special.values(), *words])}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", CLS), ("[SEP]", SEP)]
    )
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    return folder


def sentences(count):
    """Runs of neighbouring words, of differing lengths. The label is which half of the words they come from."""
    rng = np.random.default_rng(0)
    labels, starts, lengths = rng.integers(0, 2, count), rng.integers(0, 8, count), rng.integers(1, 13, count)
    texts = [
        " ".join(WORDS[20 * label + start :][:length])
        for label, start, length in zip(labels, starts, lengths, strict=True)
    ]
    return {"text": texts, "label": labels}
