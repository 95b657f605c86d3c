"""Chats, and tokenizers for any chat template."""

import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np

TURNS = (
    "{% for t in tools or [] %}TOOL {{ t | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<|close|>{% endfor %}{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)
TRL_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"


def tokenizer_for(template=TURNS, *, adds="$A"):
    """It has a token for each byte, and for each of the template's control tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(sorted({*tokens[:3], *re.findall(r"<[^<>\s'\"]+>|\[/?[A-Z_]{4,}\]", str(template))}))
    core.post_processor = processors.TemplateProcessing(single=adds, special_tokens=[("<s>", 1), ("</s>", 2)])
    named = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **named)


def chat(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def call(name, arguments, number=1):
    function = {"name": name, "arguments": arguments}
    calls = [{"type": "function", "id": f"call{number:05}", "function": function}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(name, content, number=1):
    return {"role": "tool", "name": name, "tool_call_id": f"call{number:05}", "content": content}


def tool(name, **types):
    properties = {key: {"type": kind, "description": f"The {key}."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}


def labelled_runs(tokenizer, ids, has_label):
    """The text of each run of tokens that have labels."""
    edges = np.flatnonzero(np.diff(np.asarray(has_label, np.int8), prepend=0, append=0)).reshape(-1, 2)
    return [tokenizer.decode(list(ids[start:end])) for start, end in edges]
