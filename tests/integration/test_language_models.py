"""Training on packed sequences and on sources, and saving for Hugging Face."""

import json
import math

import pytest
import torch
import transformers

import headrace
from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from tests.support.runs import launch_here, same_weights, train_here, weights
from tests.support.tables import write
from tests.support.texts import documents, save_tiny_model, sentences
from train.models.text import text_model
from train.state.run_dir import RunDir
from train.workflows.evaluate import evaluate
from train.workflows.fit import train

GPT2 = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32, "bos_token_id": 2, "eos_token_id": 3}
LLAMA = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def counted_here(jobs_here):
    return jobs_here


@pytest.mark.parametrize(("kind", "config"), [("transformer", {}), ("gpt2", GPT2), ("llama", LLAMA)])
def test_a_packed_document_gets_the_logits_that_it_would_alone(tmp_path, kind, config):
    name = str(save_tiny_model(tmp_path / "m", kind, **config)) if config else kind
    model = text_model("CausalLM", name, {"vocab_size": 45, "max_length": 32}, pretrained=False).eval()
    path = write(tmp_path / "t.parquet", {"text": documents(3, 9)})
    loader = headrace.load(f"data.path={path}", "task=clm", "text.max_length=32", "loader.batch_size=1").loader()
    (batch,) = loader

    def logits(part):
        inputs = {name: batch[name][:, part] for name in ("input_ids", "position_ids")}
        return model(**inputs, use_cache=False).logits if config else model(**inputs)

    second = slice(*torch.nonzero(batch["position_ids"][0] == 0)[1:3, 0].tolist())
    torch.testing.assert_close(logits(slice(None))[:, second], logits(second))


def test_a_model_that_would_look_across_documents_is_refused(tmp_path, text_settings):
    model = save_tiny_model(tmp_path / "m", "bloom", hidden_size=16, n_layer=1, n_head=2)
    with pytest.raises(HeadraceError, match="does not keep packed documents apart"):
        train_here(tmp_path / "run", *text_settings(sentences(200), "clm"), f"model={model}", "text.max_length=16")


def test_a_mix_learns_resumes_reports_each_source_and_opens_with_from_pretrained(tmp_path):
    model = save_tiny_model(tmp_path / "m", "gpt2", **GPT2)
    write(tmp_path / "a.parquet", sentences(300), 50)
    write(tmp_path / "b.parquet", {"text": ["w3 w2 w1"] * 60})
    data = [
        f"data.sources.{name}={{path:'{tmp_path}/{name}.parquet',weight:{w}}}" for name, w in {"a": 7, "b": 3}.items()
    ]
    data += ["task=clm", "data.val_fraction=0.2", "loader.batch_size=10"]
    typed = [
        *data,
        f"model={model}",
        f"text.tokenizer={model}",
        "text.max_length=16",
        "optimizer.lr=0.02",
        "train.epochs=4",
    ]
    typed += ["train.accumulate=2", "logging.tensorboard=true"]
    early = train_here(tmp_path / "cut", *typed, "train.max_steps=3")
    train_here(tmp_path / "cut", *typed)
    result = train_here(tmp_path / "whole", *typed)
    assert same_weights(tmp_path / "cut", tmp_path / "whole")
    assert result["val_loss"] < 0.7 * early["val_loss"]
    assert result["val_perplexity"] == pytest.approx(math.exp(result["val_loss"]))
    a, b = result["sources"].values()
    assert (a["share"], b["samples"], a["val_rows"] + b["val_rows"]) == (0.7, 3 * result["steps"], result["val_rows"])
    assert b["val_loss"] < result["val_loss"] < a["val_loss"] and b["epochs"] > 4 > a["epochs"]

    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    torch.testing.assert_close(opened.state_dict(), weights(tmp_path / "whole"), rtol=0, atol=0)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "whole")("w0")["input_ids"] == [2, 5, 3]
    settings = load_settings([*data, f"model.init_from={tmp_path}/whole/model.pt", f"run.dir={tmp_path}/scored"])
    scored = evaluate(settings, RunDir(settings), launch_here)
    assert scored["sources"]["b"]["val_loss"] == pytest.approx(b["val_loss"])


def test_accumulated_steps_count_by_their_tokens(tmp_path):
    lengths = [1, 1, 14, 14] * 2
    path = write(
        tmp_path / "t.parquet",
        {"prompt": [[5] * (15 - n) for n in lengths], "response": [[6 + n] * n for n in lengths]},
    )
    typed = [f"data.path={path}", "task=sft", "text.max_length=16", "text.eos_id=1", "text.vocab_size=30"]
    typed += [
        "model.args={width: 8, dropout: 0.0}",
        "optimizer=sgd",
        "schedule=constant",
        "train.epochs=1",
        "shuffle.enabled=false",
    ]
    train_here(tmp_path / "whole", *typed, "loader.batch_size=4")
    train_here(tmp_path / "parts", *typed, "loader.batch_size=2", "train.accumulate=2")
    train_here(tmp_path / "untrained", *typed, "loader.batch_size=4", "optimizer.lr=0")
    torch.testing.assert_close(weights(tmp_path / "parts"), weights(tmp_path / "whole"))
    assert not same_weights(tmp_path / "whole", tmp_path / "untrained")


def test_a_classifier_of_pairs_is_saved_with_its_labels(tmp_path, text_settings):
    model = save_tiny_model(tmp_path / "m", "bert", **LLAMA)
    columns = {"text": ["w1"] * 16, "second": ["w2", "w3"] * 8, "label": ["no", "yes"] * 8}
    train_here(
        tmp_path / "run", *text_settings(columns), "data.columns.text_pair=second", f"model={model}", "train.epochs=1"
    )
    opened = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "run")
    assert opened.config.id2label == {0: "no", 1: "yes"}


def test_a_run_takes_new_files_at_an_epochs_start_and_replays_them_from_its_record(tmp_path, tokenizer):
    def run(name, *more, on_event=lambda event: None):
        settings = load_settings([*typed, f"run.dir={tmp_path}/{name}", *more])
        return train(settings, RunDir(settings), on_event, launch_here)

    def grow(event):
        if not (added := tmp_path / "lake/1.parquet").exists():
            write(added, sentences(24))

    write(tmp_path / "lake/0.parquet", sentences(16))
    data = [
        f"data.path={tmp_path}/lake",
        "task=text",
        f"text.tokenizer={tokenizer}",
        "loader.batch_size=8",
        "data.refresh=true",
    ]
    typed = [*data, "train.epochs=3", "logging.tensorboard=false", "model.args={width: 8}"]
    assert run("whole", on_event=grow)["steps"] == 2 + 5 + 5
    (tmp_path / "lake/1.parquet").unlink()
    run("cut", "train.max_steps=4", on_event=grow)
    write(tmp_path / "lake/2.parquet", sentences(8))
    run("cut", "train.max_steps=6")  # in mid-epoch, so it must not take that file
    (tmp_path / "lake/2.parquet").unlink()
    assert run("cut")["resumed_from_step"] == 6 and same_weights(tmp_path / "cut", tmp_path / "whole")
    replayed = headrace.load(*data).restored(json.loads((tmp_path / "cut/index/state.json").read_text()))
    assert [replayed.at_step(step).num_rows for step in (1, 2, 11)] == [16, 40, 40]
