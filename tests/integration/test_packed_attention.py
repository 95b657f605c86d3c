"""In a packed batch of any size, each document gets the logits that it would get alone, under every attention."""

from itertools import pairwise
from unittest import mock

import pytest
import torch
from transformers import TrainingArguments, modeling_flash_attention_utils

import headrace
from headrace.loader.device import to_device
from headrace.loader.huggingface import Trainer
from headrace.loader.packed import BOUNDARIES, document_boundaries, looks_across_documents
from tests.support.tables import write
from tests.support.texts import documents
from tests.support.trainers import llama
from train.objectives import causal


@pytest.fixture(autouse=True)
def flash_kernels_in_torch():
    """Transformers' own code for FlashAttention runs, on functions that do what the two kernels do."""

    def whole(*states):
        heads_first = [own.transpose(-3, -2).float() for own in states]
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(-3, -2)

    def cut(*states, cu_seqlens_q, cu_seqlens_k, longest):
        assert (cu_seqlens_q.dtype, cu_seqlens_k.tolist()) == (torch.int32, cu_seqlens_q.tolist())
        assert longest == cu_seqlens_q.diff().max()
        return torch.cat([whole(*(own[start:end] for own in states)) for start, end in pairwise(cu_seqlens_q)])

    def options(max_seqlen_q=None, **_):
        return {} if max_seqlen_q is None else {"longest": max_seqlen_q}

    kernels = (whole, cut, None, None, None), (options, options)
    with mock.patch.object(modeling_flash_attention_utils, "lazy_import_flash_attention", return_value=kernels):
        yield


def packed(folder, batch_size, **settings):
    path = write(folder / "t.parquet", {"text": [[5 + n % 40 for n in ids] for ids in documents(30, longest=9)]})
    typed = ["task=clm", "text.max_length=12", "text.eos_id=3", f"loader.batch_size={batch_size}"]
    return headrace.load(f"data.path={path}", *typed, **settings)


def in_own_loop(model, pipe):
    return model(**next(iter(pipe.loader(workers=1))), use_cache=False).logits


def in_trainer(model, pipe):
    trainer = Trainer(model, TrainingArguments("out", use_cpu=True), pipe=pipe)
    return model(**next(iter(trainer.get_train_dataloader()))).logits


def in_objective(model, pipe):
    assert not causal._probed(model, looks_across_documents)
    batch = to_device(pipe.batch(0), torch.device("cpu"))
    return causal._logits(model, batch["input_ids"], batch["position_ids"])


@pytest.mark.parametrize("attention", ["flash_attention_2", "sdpa", "eager"])
@pytest.mark.parametrize("batch_size", [1, 3])
@torch.no_grad()
def test_documents_are_kept_apart(tmp_path, attention, batch_size):
    model, pipe = llama().eval(), packed(tmp_path, batch_size)
    ids, positions = (torch.from_numpy(pipe.batch(0)[name]).flatten() for name in ("input_ids", "position_ids"))
    alone = ids.tensor_split((positions == 0).nonzero()[1:, 0])
    assert len(alone) > batch_size
    expected = torch.cat([model(document[None]).logits[0] for document in alone])
    model.config._attn_implementation = attention
    for logits in (in_own_loop, in_trainer, in_objective):
        torch.testing.assert_close(logits(model, pipe).flatten(0, 1), expected, rtol=1e-4, atol=1e-4)
    assert model.config._attn_implementation == attention


def test_the_boundaries_are_those_that_transformers_finds_and_follow_the_users_steps(tmp_path):
    for batch in packed(tmp_path, 4).loader(workers=1, rank=1, world_size=2):
        offsets, longest = modeling_flash_attention_utils.prepare_fa_kwargs_from_position_ids(batch["position_ids"])
        assert [batch[name].tolist() for name in BOUNDARIES] == [own.tolist() for own in (*offsets, *longest)]

    def last_half(batch):
        return batch | {name: batch[name][:, 6:] for name in ("input_ids", "position_ids", "labels")}

    halved = next(iter(packed(tmp_path, 4, batch_steps=[last_half]).loader(workers=1)))
    assert {0, 6, 12, 18, 24} <= {*halved["cu_seq_lens_q"].tolist()}
    assert document_boundaries(torch.tensor([[2, 3, 0], [1, 2, 3]]))["cu_seq_lens_k"].tolist() == [0, 2, 3, 6]
