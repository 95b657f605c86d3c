"""A real chat model fine-tunes on tool calls as it does under TRL.

HEADRACE_TEST_CHAT_MODEL names the folder of HuggingFaceTB/SmolLM2-135M-Instruct.
"""

import json
import os
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import headrace
from tests.support.chats import TRL_TEMPLATES, call, chat, result, tool
from tests.support.tables import write

MODEL, STEPS = Path(os.environ.get("HEADRACE_TEST_CHAT_MODEL", "/nowhere")).absolute(), 3
WEATHER, ADD = tool("weather", city="string"), tool("add", a="integer", b="integer")
ROWS = [
    ([call("weather", {"city": "Oslo"}), result("weather", "-3"), "It is -3 °C."], "How cold is Oslo?", WEATHER),
    ([call("add", {"a": 17, "b": 25}), result("add", "42"), "It is 42."], "What is 17 + 25?", ADD),
]
CHATS = [[*chat(asked), *turns[:2], chat("", turns[2])[1], *chat("Thanks!", "Any time.")] for turns, asked, _ in ROWS]
TOOLS = [[own] for *_, own in ROWS]


def written_out(messages, tools):
    """The model's own template prints neither tools nor calls, so it was trained with both in the messages' text."""

    def plain(message):
        calls = json.dumps([own["function"] for own in message.get("tool_calls", ())])
        return {"role": message["role"], "content": message["content"] or f"<tool_call>{calls}</tool_call>"}

    return [{"role": "system", "content": f"<tools>{json.dumps(tools)}</tools>"}, *map(plain, messages)]


def token_losses(model, batch):
    """Sorted by label, since the two put the chats in different orders."""
    inputs = {
        name: torch.as_tensor(batch[name]) for name in ("input_ids", "attention_mask", "position_ids") if name in batch
    }
    with torch.no_grad():
        logits = model.eval()(**inputs, use_cache=False).logits[:, :-1]
    labels = torch.as_tensor(batch["labels"])[:, 1:]
    losses = functional.cross_entropy(logits[labels != -100], labels := labels[labels != -100], reduction="none")
    return torch.tensor(sorted(zip(labels.tolist(), losses.tolist(), strict=True)), dtype=torch.float64)


def outcome(trainer, batch):
    before = token_losses(trainer.model, batch)
    trainer.train()
    steps = torch.tensor([own["loss"] for own in trainer.state.log_history if "loss" in own], dtype=torch.float64)
    return {"tokens before": before, "steps": steps, "tokens after": token_losses(trainer.model, batch)}


@pytest.mark.release
@pytest.mark.skipif(not MODEL.is_dir(), reason="HEADRACE_TEST_CHAT_MODEL names no folder")
@pytest.mark.parametrize("template", [None, TRL_TEMPLATES / "qwen2_5.jinja"], ids=["its own template", "Qwen2.5's"])
def test_each_tokens_loss_is_that_under_trl_before_and_after_fine_tuning(template):
    import datasets
    import transformers
    import trl

    from headrace.loader.huggingface import Trainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    if template:
        tokenizer.chat_template = template.read_text()
        columns = {"messages": CHATS, "tools": list(map(json.dumps, TOOLS))}
    else:
        columns = {"messages": list(map(written_out, CHATS, TOOLS))}
    shared = {"max_steps": STEPS, "learning_rate": 1e-3, "optim": "sgd", "logging_steps": 1, "use_cpu": True}
    shared |= {"bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "report_to": []}

    def model():
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    # TRL gets the chats as they were written, and Headrace as parquet's structs hold them.
    dataset = datasets.Dataset.from_dict(columns, on_mixed_types="use_json")
    config = trl.SFTConfig("trl", assistant_only_loss=True, per_device_train_batch_size=len(CHATS), **shared)
    theirs = trl.SFTTrainer(model(), config, train_dataset=dataset, processing_class=tokenizer)
    length = sum(map(len, theirs.train_dataset["input_ids"]))
    expected = outcome(theirs, theirs.data_collator(list(theirs.train_dataset)))
    del theirs

    typed = [f"data.path={write(Path.cwd() / 'chats.parquet', columns)}", f"text.tokenizer={MODEL}", "engine=local"]
    typed += [f"text.chat_template={template or 'null'}", f"text.max_length={length}", "loader.batch_size=1"]
    pipe = headrace.load("task=sft", *typed)
    found = outcome(Trainer(model(), transformers.TrainingArguments("headrace", **shared), pipe=pipe), pipe.batch(0))

    print({name: f"{len(own)}: {(found[name] - own).abs().max():.1e}" for name, own in expected.items()})
    print("mean loss", *(f"{found[name][:, 1].mean():.4f}" for name in ("tokens before", "tokens after")))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)
    assert found["tokens after"][:, 1].mean() < found["tokens before"][:, 1].mean()
