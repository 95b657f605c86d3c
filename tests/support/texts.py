"""A real tokenizer and tiny Hugging Face models, made on the spot."""

import numpy as np

WORDS = [f"w{number}" for number in range(40)]
PAD, UNK, CLS, SEP, MASK = range(5)


def save_tokenizer(folder, words=WORDS, **options):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate([*special.values(), *words])}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", CLS), ("[SEP]", SEP)]
    )
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special, **options).save_pretrained(folder)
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


EOS = 1


def documents(count, longest=40, first=2, seed=0):
    """Lists of token ids in which no id occurs twice, so a token tells its document and its place there."""
    lengths = np.random.default_rng(seed).integers(1, longest + 1, count)
    return [ids.tolist() for ids in np.split(first + np.arange(lengths.sum()), np.cumsum(lengths)[:-1])]


def runs_of(batch, name="input_ids"):
    """A packed batch's valid sequences, cut wherever the positions start again."""
    values, positions = (batch[key][batch["valid"]].ravel() for key in (name, "position_ids"))
    return [run.tolist() for run in np.split(values, np.flatnonzero(positions == 0)[1:])]


def save_tiny_model(folder, kind, **config):
    import transformers

    transformers.AutoConfig.for_model(kind, vocab_size=len(WORDS) + 5, **config).save_pretrained(folder)
    return save_tokenizer(folder)
