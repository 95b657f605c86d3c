"""`headrace predict` gives each row of a corpus the loss that transformers gives it alone."""

import math

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers

from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from tests.support.runs import launch_here, train_here
from tests.support.tables import write
from tests.support.texts import CLS, SEP, WORDS, save_tokenizer
from train.workflows.fit import on_engine
from train.workflows.predict import predict

WIDTH = 12
TEXTS = [" ".join(np.random.default_rng(n).choice(WORDS, n)) for n in (3, 10, 0, 11, 1, 40, 16, 7, 7)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A published model, whose large weights make each token's context matter."""
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": WIDTH, "vocab_size": len(WORDS) + 5}
    config = transformers.GPT2Config(**sizes, initializer_range=0.5, bos_token_id=CLS, eos_token_id=SEP)
    transformers.GPT2LMHeadModel(config).save_pretrained(path := tmp_path_factory.mktemp("model"))
    return save_tokenizer(path)


def published(folder, task="clm"):
    return [f"task={task}", f"model={folder}", "model.pretrained=true"]


def scored(out, table, *overrides, launch=launch_here):
    predict(load_settings([f"data.path={table}", f"predict.out={out}", *overrides]), lambda event: None, launch)
    return pq.read_table(out).to_pydict()


@torch.no_grad()
def loss_alone(model, ids, labels, width=WIDTH):
    """transformers' loss, in sliding windows if the row is too long for one."""
    total, done = 0, 0
    for start in range(0, len(ids), width // 2):
        end = min(start + width, len(ids))
        targets = [-100] * (done - start) + labels[done:end]
        if count := sum(label != -100 for label in targets[1:]):
            total += count * model(torch.tensor([ids[start:end]]), labels=torch.tensor([targets])).loss.item()
        done = end
    return total / sum(label != -100 for label in labels[1:])


def test_documents_of_any_length_are_scored_alone_and_a_resume_goes_on(folder, tmp_path):
    model, tokenizer = (
        kind.from_pretrained(folder) for kind in (transformers.GPT2LMHeadModel, transformers.AutoTokenizer)
    )
    ids = tokenizer(TEXTS)["input_ids"]
    table = write(tmp_path / "t.parquet", {"text": [*TEXTS, None], "id": range(10)}, 4)
    typed = [*published(folder), "data.keep=[id]", "predict.file_rows=4", "loader.batch_size=4"]
    found = scored(tmp_path / "out", table, *typed)
    assert (found["id"], found["error"]) == (list(range(10)), [None] * 9 + ["it has no text"])
    assert found["loss"] == [*(pytest.approx(loss_alone(model, own, own), rel=1e-5) for own in ids), None]
    assert found["perplexity"][:9] == pytest.approx(list(map(math.exp, found["loss"][:9])))
    assert found["num_tokens"] == [*map(len, ids), None]
    assert found["scored_tokens"] == [*(len(own) - 1 for own in ids), None]
    singly = scored(tmp_path / "singly", table, *published(folder), "loader.batch_size=1")
    assert singly["loss"][:9] == pytest.approx(found["loss"][:9], rel=1e-5)

    (tmp_path / "out/part-00001.parquet").unlink()
    with pytest.raises(HeadraceError, match=r"text\.max_length was 12"):
        scored(tmp_path / "out", table, *typed, "text.max_length=8")
    with pytest.raises(HeadraceError, match="the weights"):
        scored(tmp_path / "out", table, *typed, "model.args.layer_norm_epsilon=0.1")
    assert scored(tmp_path / "out", table, *typed) == found


@pytest.mark.slow
def test_a_run_scores_ids_in_shorter_windows_and_marks_bad_rows(folder, tmp_path, jobs_here):
    good = np.random.default_rng(0).integers(5, 45, 30).tolist()
    typed = [*published(folder), f"text.tokenizer={folder}", f"text.max_length={WIDTH}", "loader.batch_size=2"]
    train_here(
        tmp_path / "run",
        f"data.path={write(tmp_path / 'a.parquet', {'ids': [good]})}",
        *typed,
        "data.columns.text=ids",
        "train.epochs=1",
    )
    table = write(tmp_path / "b.parquet", {"ids": [[], good, [7, 99], [SEP], [7, None]], "loss": range(5)})
    typed = [f"model.init_from={tmp_path}/run/model.pt", "text.max_length=7", "loader.batch_size=2"]
    found, ids = scored(tmp_path / "out", table, *typed), [*good, SEP]
    expected = loss_alone(transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "run"), ids, ids, 7)
    assert found["loss"] == [None, pytest.approx(expected, rel=1e-5), None, None, None]
    assert [error and error.split()[-1] for error in found["error"]] == [
        "score",
        None,
        "vocabulary",
        "score",
        "vocabulary",
    ]
    with pytest.raises(HeadraceError, match="predictions have a loss of their own"):
        scored(tmp_path / "other", table, *typed, "data.keep=[loss]")


def test_an_example_is_scored_on_its_response_however_long(folder, tmp_path):
    prompts, responses = [[5, 6], list(range(5, 35)), [7]], [[8, 9, SEP], [*range(20, 30), SEP], None]
    table = write(tmp_path / "t.parquet", {"prompt": prompts, "response": responses})
    found, model = (
        scored(tmp_path / "out", table, *published(folder, "sft")),
        transformers.GPT2LMHeadModel.from_pretrained(folder),
    )
    expected = [loss_alone(model, a + b, [-100] * len(a) + b) for a, b in zip(prompts[:2], responses[:2], strict=True)]
    assert found["loss"][:2] == pytest.approx(expected, rel=1e-5)
    assert (found["num_tokens"], found["scored_tokens"]) == ([5, 41, None], [3, 11, None])
    assert "no response" in found["error"][2]


def saved_model(path, kind, auto=transformers.AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS) + 5, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, initializer_range=0.5, **options)
    (model := auto.from_config(config).eval()).save_pretrained(path)
    return model, save_tokenizer(path)


@pytest.mark.parametrize(("kind", "options"), [("bloom", {}), ("mamba", {}), ("mpt", {"max_seq_len": WIDTH})])
def test_a_model_that_cannot_keep_packed_documents_apart_still_scores_rows(tmp_path, kind, options):
    model, path = saved_model(tmp_path / "model", kind, **options)
    found = scored(tmp_path / "out", write(tmp_path / "t.parquet", {"text": TEXTS}), *published(path))
    ids, width = transformers.AutoTokenizer.from_pretrained(path)(TEXTS)["input_ids"], options.get("max_seq_len", 99)
    assert found["loss"] == pytest.approx([loss_alone(model, own, own, width) for own in ids], rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "auto", "cause"),
    [
        ("bert", transformers.AutoModelForMaskedLM, "sees the tokens that it is to predict"),
        ("llama", transformers.AutoModelForSequenceClassification, r"have no lm_head\.weight"),
    ],
)
def test_a_model_whose_losses_would_mean_nothing_is_refused(tmp_path, kind, auto, cause):
    _, path = saved_model(tmp_path / "model", kind, auto, intermediate_size=16)
    with pytest.raises(HeadraceError, match=cause):
        scored(tmp_path / "out", write(tmp_path / "t.parquet", {"text": TEXTS}), *published(path))


def as_example(row):
    return {"prompt": row["question"], "response": row["answer"]}


@pytest.mark.slow
def test_a_chat_and_a_prepared_row_are_scored_as_their_ids_are(folder, tmp_path):
    template = "{% for m in messages %}{{ '[CLS] ' if m.role == 'user' }}{{ m.content }} [SEP] {% endfor %}"
    typed = [*published(folder, "sft"), f"text.tokenizer={save_tokenizer(tmp_path / 'k', chat_template=template)}"]
    chat = [{"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": "w3"}]
    table = write(tmp_path / "t.parquet", {"messages": [chat]})
    model = transformers.GPT2LMHeadModel.from_pretrained(folder)
    expected = pytest.approx([loss_alone(model, [CLS, 6, 7, SEP, 8, SEP], [-100] * 4 + [8, SEP])], rel=1e-5)
    assert scored(tmp_path / "chat", table, *typed)["loss"] == expected
    (other := tmp_path / "other.jinja").write_text(template.replace("[CLS]", "w0"))
    with pytest.raises(HeadraceError, match=r"text\.chat_template was"):
        scored(tmp_path / "chat", table, *typed, f"text.chat_template={other}")
    table = write(tmp_path / "u.parquet", {"question": ["w1 w2"], "answer": [" w3"]})
    expected = pytest.approx([loss_alone(model, [CLS, 6, 7, 8, SEP], [-100] * 3 + [8, SEP])], rel=1e-5)
    assert scored(tmp_path / "prepared", table, *typed, f"prepare={__name__}.as_example")["loss"] == expected


def assert_as_in_this_process(folder, tmp_path, *overrides):
    table = write(tmp_path / "t.parquet", {"text": [None, *TEXTS, "w1"]}, 4)
    here = scored(tmp_path / "here", table, *published(folder))
    found = scored(tmp_path / "out", table, *published(folder), "loader.batch_size=4", *overrides, launch=on_engine)
    assert found["loss"][1:] == pytest.approx(here["loss"][1:], rel=1e-5)
    assert (found["num_tokens"], found["error"]) == (here["num_tokens"], here["error"])


@pytest.mark.slow
def test_two_local_ranks_give_the_same_losses(folder, tmp_path):
    assert_as_in_this_process(folder, tmp_path, "engine=local", "scale.workers=2")


@pytest.mark.release
def test_ray_gives_the_same_losses(cluster, folder, tmp_path):
    assert_as_in_this_process(folder, tmp_path)
