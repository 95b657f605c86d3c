"""Runs Hugging Face's stock trainers and ours on the same rows. As a script, it does so on the ranks of torchrun."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import torch
import transformers
from transformers import AutoConfig, default_data_collator

import headrace
from headrace.batching.values import each_leaf
from headrace.loader import huggingface
from tests.support.tables import encode, pixels, write
from tests.support.texts import PAD, SEP, WORDS, save_tokenizer

BATCH, VOCABULARY = 8, len(WORDS) + 5
# The rows of each table. At the end of the first, two ranks get 4 and 2; of the second, one gets a stand-in.
TABLES = {"short": (38, 14), "stand-in": (35, 9), "whole": (32, 16)}
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def columns(rows, seed):
    rng = np.random.default_rng(seed)
    lengths = np.resize([3, 9, 5, 11, 7], rows)  # with an end token each, about as many sequences of 8 as rows
    ids = [rng.integers(5, VOCABULARY, length).tolist() for length in lengths]
    return {
        "ids": ids,
        "image": [encode(pixels(seed + n)) for n in range(rows)],
        "label": np.arange(rows) % 3,
        "score": rng.normal(size=rows),
        "tags": [[n % 3, 3] for n in range(rows)],
    }


def write_tables(folder):
    for name, (training, validation) in TABLES.items():
        write(folder / name / "train.parquet", columns(training, 0), 10)
        write(folder / name / "held.parquet", columns(validation, 100))
        save_tokenizer(folder / name / "tokenizer")
    return folder


@cache
def tokenizer_in(folder):
    return transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")


def built(auto, kind, **config):
    """Most models take `**kwargs` and ignore `num_items_in_batch`. The stock Trainer is right only if it is told so."""
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(AutoConfig.for_model(kind, **config))
    model.accepts_loss_kwargs = auto == "CausalLM"
    return model


def convnext(labels, problem, **config):
    sizes = {"num_stages": 1, "hidden_sizes": [8], "depths": [2], "layer_scale_init_value": 1.0}
    return partial(built, "ImageClassification", "convnext", num_labels=labels, problem_type=problem, **sizes, **config)


def bert(auto, labels=3):
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return partial(built, auto, "bert", vocab_size=VOCABULARY, num_labels=labels, **SIZES, **still)


llama = partial(built, "CausalLM", "llama", vocab_size=VOCABULARY, initializer_range=0.5, **SIZES)
bart = partial(
    built,
    "Seq2SeqLM",
    "bart",
    vocab_size=VOCABULARY,
    d_model=16,
    dropout=0,
    **{f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")},
)


class Detector(torch.nn.Module):
    """Takes labels as DETR does: for each image, a mapping with any number of boxes."""

    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(1, 4)

    def forward(self, size, labels):
        boxes = self.head(size)
        losses = [(own["boxes"] - box).square().mean() for box, own in zip(boxes, labels, strict=True)]
        return {"loss": torch.stack(losses).mean(), "boxes": boxes}


def with_boxes(samples):
    boxes = [torch.tensor(sample["ids"], dtype=torch.float32)[:, None].repeat(1, 4) / 40 for sample in samples]
    labels = [transformers.BatchFeature({"boxes": own}) for own in boxes]
    return transformers.BatchFeature({"size": torch.tensor([[len(own) / 9] for own in boxes]), "labels": labels})


class OwnLoss(transformers.Trainer):
    """As users write it: it never calls the base class's, ignores the count, and gathers rows of its own accord."""

    def create_scheduler(self, num_training_steps, optimizer=None):
        assert len(self.get_train_dataloader())  # which must not take the place of the loop's
        return super().create_scheduler(num_training_steps, optimizer)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = (outputs.logits - torch.nn.functional.one_hot(labels, 3)).square().mean()
        if model.training:
            self.gathered = [*getattr(self, "gathered", []), *self.accelerator.gather_for_metrics(labels).tolist()]
        return (loss, outputs) if return_outputs else loss


def preferred(sample):
    ids = sample["ids"]
    return {"prompt_ids": ids[:2], "chosen_ids": ids[2:], "rejected_ids": ids[:0:-1]}


def in_pairs(samples):
    from trl.trainer.dpo_trainer import DataCollatorForPreference

    return DataCollatorForPreference(PAD)(samples)


def tokens(sample, labels):
    return {"input_ids": sample["ids"], "attention_mask": [1] * len(sample["ids"]), **labels(sample)}


def tagged(sample):
    return {"labels": [-100 if token % 4 == 0 else token % 3 for token in sample["ids"][:-1]] + [0]}


def answered(sample):
    return {"labels": [-100, *sample["ids"][1:]]}


def span(sample):
    return {"start_positions": sample["label"], "end_positions": 2}


@dataclass(frozen=True)
class Case:
    model: Callable
    settings: tuple = ()
    labels: Callable | None = None  # of the samples that `map` makes
    collator: str | Callable | None = None
    base: str | type = "Trainer"
    arguments: dict = field(default_factory=dict)
    takes_means_of_tokens: bool = False  # on each rank, so that even the stock class depends on the world size

    def collate(self, folder):
        if isinstance(self.collator, str):
            width = 12 if self.labels is span else None  # a span's softmax runs over the padding too
            return getattr(transformers, self.collator)(tokenizer_in(folder), pad_to_multiple_of=width)
        return self.collator

    def pipe(self, folder, *overrides):
        paths = [f"data.path={folder}/train.parquet", f"data.val_path={folder}/held.parquet"]
        functions = {"collate": self.collate(folder)} if self.collator else {}
        if self.labels:
            functions["map"] = partial(tokens, labels=self.labels)
        typed = [*paths, f"loader.batch_size={BATCH}", "shuffle.enabled=false", *self.settings, *overrides]
        return headrace.load(*typed, **functions)

    def rows(self, folder, pipe):
        """The samples of a split, for a DataLoader."""
        if self.collator:
            samples = pq.read_table(pipe.locate(0)[0]).to_pylist()[: pipe.steps_per_epoch * BATCH]
            return [tokens(sample, self.labels) if self.labels else {"ids": sample["ids"]} for sample in samples]
        names = {"image": "pixel_values", "label": "labels"} | {n: n for n in ("input_ids", "position_ids", "labels")}
        return [
            {new: batch[old][row] for old, new in names.items() if old in batch}
            for batch in pipe.loader(workers=1, rank=0, world_size=1)
            for row in range(len(batch["valid"]))
        ]


IMAGES = ("image_size=16", "augment=none")  # so that each epoch has the same rows
PACKED = ("task=clm", "data.columns.text=ids", f"text.eos_id={SEP}", f"text.pad_id={PAD}", "text.max_length=8")
CLASSIFIED = {"labels": lambda sample: {"label": sample["label"]}, "collator": "DataCollatorWithPadding"}
CASES = {
    "classes": Case(convnext(3, "single_label_classification"), ("task=classify", *IMAGES)),
    "regression": Case(convnext(1, "regression"), ("task=regress", *IMAGES, "data.columns.label=score")),
    "several labels": Case(
        convnext(4, "multi_label_classification"), ("task=multilabel", *IMAGES, "data.columns.label=tags")
    ),
    "token classes": Case(
        bert("TokenClassification"), (), tagged, "DataCollatorForTokenClassification", takes_means_of_tokens=True
    ),
    "next tokens": Case(llama, (), answered, "DataCollatorForSeq2Seq"),
    "packed": Case(llama, PACKED),
    "spans": Case(bert("QuestionAnswering", 2), (), span, "DataCollatorWithPadding"),
    "boxes": Case(
        Detector,
        ("data.keep=[ids]",),
        collator=with_boxes,
        arguments={"remove_unused_columns": False, "eval_do_concat_batches": False},
    ),
    "own loss": Case(bert("SequenceClassification"), base=OwnLoss, **CLASSIFIED),
    "seq2seq": Case(
        bart,
        (),
        lambda sample: {"labels": sample["ids"][:3]},
        "DataCollatorForSeq2Seq",
        "Seq2SeqTrainer",
        {"predict_with_generate": True, "generation_max_length": 4},
    ),
    "sft packed": Case(llama, PACKED, base="SFTTrainer"),
    "sft collated": Case(llama, (), answered, "DataCollatorForSeq2Seq", "SFTTrainer"),
    "dpo": Case(llama, (), preferred, in_pairs, "DPOTrainer", {"prediction_loss_only": True}),
}
IN_TRL = {"SFTTrainer": "SFTConfig", "DPOTrainer": "DPOConfig"}


def classes_of(case):
    if case.base in IN_TRL:
        import trl

        return getattr(trl, case.base), getattr(trl, IN_TRL[case.base])
    base = getattr(transformers, case.base) if isinstance(case.base, str) else case.base
    is_seq2seq = case.base == "Seq2SeqTrainer"
    return base, transformers.Seq2SeqTrainingArguments if is_seq2seq else transformers.TrainingArguments


def arguments_of(case, out, **given):
    quiet = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
    steps = {"num_train_epochs": 2, "logging_steps": 1, "save_strategy": "no", "gradient_accumulation_steps": 2}
    plain = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0}  # under which a wrong scale shows
    if case.base in IN_TRL:
        quiet["gradient_checkpointing"] = False
    if case.labels:
        steps["include_num_input_tokens_seen"] = "non_padding"
    return classes_of(case)[1](str(out), **quiet | steps | plain | case.arguments | given)


def sums(results):
    """Metrics that any row too many or too few changes."""
    leaves = []
    each_leaf(leaves.append, [results.predictions, results.label_ids])
    return {"sum": sum(float(np.abs(leaf[leaf != -100]).sum()) for leaf in leaves)}


def trainer_for(case, folder, pipe, arguments, *, stock=False, **options):
    base = classes_of(case)[0]
    transformers.set_seed(0)
    options = {"model": case.model(), "compute_metrics": sums, "processing_class": tokenizer_in(folder)} | options
    if case.labels is answered:  # each rank pads to its own longest row, so logits for padding depend on the ranks
        options["preprocess_logits_for_metrics"] = lambda out, labels: out.masked_fill(labels[..., None] < 0, -100)
    if case.base == "DPOTrainer":
        options["ref_model"] = case.model()
    if stock:
        train, held = (case.rows(folder, split) for split in (pipe, pipe.validation))
        if case.base in IN_TRL:
            import datasets

            train, held = map(datasets.Dataset.from_list, (train, held))
            base = type("Tokenised", (base,), {"_prepare_dataset": lambda self, dataset, *_: dataset})
        arguments.per_device_train_batch_size = arguments.per_device_eval_batch_size = BATCH // arguments.world_size
        arguments.train_sampling_strategy, arguments.remove_unused_columns = "sequential", False
        collator = case.collate(folder) or default_data_collator
        options |= {"train_dataset": train, "eval_dataset": held, "data_collator": collator}
    else:
        bases = (huggingface.Trainer,) if base is transformers.Trainer else (huggingface.Trainer, base)
        base, options = type("Mine", bases, {}), options | {"pipe": pipe}
    with mock.patch.dict(os.environ, CI="1"):  # which keeps TRL from reporting its use
        trainer = base(args=arguments, **options)
    if stock and case.model is Detector and arguments.world_size == 1:
        # Left alone, it cuts each image's boxes in a short last batch to that batch's number of rows.
        whole_rows = partial(trainer.accelerator.gather_for_metrics, use_gather_object=True)
        trainer.gather_function = trainer.accelerator.gather_for_metrics = whole_rows
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def outcome(trainer, resume=None):
    trainer.train(resume)
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    names = ("loss", "grad_norm", "mean_token_accuracy", "rewards/margins")
    logged = {name: [entry.get(name, 0) for entry in steps] for name in names}
    metrics, predicted = trainer.evaluate(), trainer.predict(trainer.eval_dataset)
    return logged | {
        "weights": torch.cat([parameter.detach().flatten() for parameter in trainer.model.parameters()]).cpu().numpy(),
        "tokens": trainer.state.num_input_tokens_seen,
        "gathered": getattr(trainer, "gathered", []),
        "eval_loss": metrics["eval_loss"],
        "eval_sum": metrics.get("eval_sum", 0),
        "predictions": predicted.predictions,
        "label_ids": predicted.label_ids,
    }


def stock_outcome(name, folder, out, *overrides, **arguments):
    """For packed sequences, `eval_loss` is the stock class's with all the rows in one batch.

    So it is for `Seq2SeqTrainer`, which counts a short last batch as a full one.
    """
    case = CASES[name]
    pipe = case.pipe(folder, *overrides)
    trainer = trainer_for(case, folder, pipe, arguments_of(case, out, **arguments), stock=True)
    found = outcome(trainer)
    if "packed" in name or name == "seq2seq":
        trainer.args.per_device_eval_batch_size = pipe.validation.num_samples
        found["eval_loss"] = trainer.evaluate()["eval_loss"]
    return found


def our_outcome(name, folder, out, *overrides, resume=None, **arguments):
    case = CASES[name]
    arguments = arguments_of(case, out, dataloader_num_workers=1, **arguments)
    return outcome(trainer_for(case, folder, case.pipe(folder, *overrides), arguments), resume)


def assert_close(ours, theirs, where=""):
    if theirs is None:
        assert ours is None, where
    elif hasattr(theirs, "keys"):
        assert ours.keys() == theirs.keys(), where
        for name in theirs:
            assert_close(ours[name], theirs[name], f"{where} {name}")
    elif isinstance(theirs, list | tuple) and not all(np.isscalar(item) for item in theirs):
        for own, other in zip(ours, theirs, strict=True):
            assert_close(own, other, where)
    else:
        assert np.shape(ours) == np.shape(theirs), where
        np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=2e-4, err_msg=where)


SAVING = {"save_strategy": "steps", "save_steps": 2}  # an epoch has three steps


def on_two_ranks(folder, names):
    """Saves each rank's outcomes, with a last batch that is short on one rank, empty on one, or whole."""
    found, short = {}, folder / "short"
    for name in names:
        out = folder / "two" / name
        found[name, "short"] = our_outcome(name, short, out, **SAVING)
        torch.distributed.barrier()
        found[name, "resumed"] = our_outcome(name, short, out, resume=str(out / "checkpoint-2"))
        found[name, "stand-in"] = our_outcome(name, folder / "stand-in", out)
        found[name, "whole"] = []
        if name == "boxes":  # which the stock class cannot gather, since their numbers differ between the ranks
            continue
        for pools in (True, False) if name in ("token classes", "next tokens") else (True,):
            given = name, folder / "whole", out
            runs = [run(*given, average_tokens_across_devices=pools) for run in (our_outcome, stock_outcome)]
            found[name, "whole"].append(runs)
    with mock.patch.object(transformers.Trainer, "get_tp_size", return_value=2):  # whole copies act as shards would
        for name in sorted({"classes", "next tokens"} & {*names}):
            found[name, "replicas"] = our_outcome(name, folder / "stand-in", folder / "two")
    torch.save(found, folder / f"rank-{torch.distributed.get_rank()}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    from tests.support import trainers  # a state names `map` and `collate` by their module

    trainers.on_two_ranks(Path(sys.argv[1]), sys.argv[2:])
