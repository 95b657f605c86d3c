"""Stops a Trainer whose arguments, methods or parallel modes a pipeline would ignore or get wrong."""

import inspect
from collections.abc import Mapping
from typing import Any

import transformers

from headrace.errors import HeadraceError
from headrace.loader.huggingface.inputs import parameters_of
from headrace.loader.packed import looks_across_documents
from headrace.local import launcher

_ROUNDING = 0.05  # in bfloat16, where a mixture of experts adds its parts in any order
_REPLACED_OPTIONS = {
    "train_dataset": "The rows are those of data.path.",
    "eval_dataset": "Set data.val_fraction, val_filter or val_path.",
    "data_collator": "Give it to headrace.load as `collate`.",
    "formatting_func": "Give headrace.load a `prepare` or a `map`.",
}
# Each argument that would have no effect, and what does its job. Those from `packing` on are TRL's.
_IDLE_ARGUMENTS = {
    "auto_find_batch_size": "Set loader.batch_size, and gradient_accumulation_steps to fit the memory.",
    "ignore_data_skip": "A resume reads none of the batches before it anyway.",
    "data_seed": "Set the pipeline's seed.",
    "dataloader_drop_last": "Set loader.drop_last=true.",
    "train_sampling_strategy": "To group rows by length, set text.bucket.",
    "packing": "task=sft and task=clm pack.",
    "eval_packing": "task=sft and task=clm pack, in validation too.",
    "padding_free": "task=sft and task=clm pack.",
    "packing_strategy": "task=sft packs whole examples, and task=clm joins and cuts.",
    "max_length": "Set text.max_length, or truncate in `map`.",
    "truncation_mode": "Truncate in `map`.",
    "pad_to_multiple_of": "Pad in `collate`.",
    "assistant_only_loss": "task=sft has labels only on the responses.",
    "completion_only_loss": "task=sft has labels only on the responses, and task=clm on all tokens.",
    "dataset_text_field": "Set data.columns.text.",
    "chat_template_path": "Save the template with the tokenizer that text.tokenizer names.",
    "eos_token": "Set text.eos_id.",
    "shuffle_dataset": "Set shuffle.enabled=true.",
    "precompute_ref_log_probs": "Store them in the table, and pass them on in `map`.",
}
_SAMPLING_METHODS = ("_get_train_sampler", "_get_eval_sampler")
_LOADING_METHODS = ("get_train_dataloader", "get_eval_dataloader")


def check_options(options: Mapping[str, Any], pipe: Any) -> None:
    for name, cure in _REPLACED_OPTIONS.items():
        if options.get(name) is not None:
            raise HeadraceError(f"{name} has no use here, since the batches come from `pipe`. Leave it out. {cure}")
    if pipe.refreshes:
        raise HeadraceError("The Trainer fixes the length of an epoch, so it cannot follow data.refresh.")


def check_arguments(args: Any, pipe: Any) -> None:
    """An argument may have its default, or a value that says what the pipeline does anyway."""
    settings, samples = pipe.settings, pipe.split.samples
    agreed = {
        "data_seed": [settings.seed],
        "dataloader_drop_last": [settings.loader.drop_last],
        "train_sampling_strategy": ["sequential"],
        "max_length": [None, samples.facts().get("max_length")],
        "pad_to_multiple_of": [None, 128],  # which TRL puts in place of "auto"
        "completion_only_loss": [samples.keeps_rows_whole],
        "shuffle_dataset": [settings.shuffle.enabled],
    } | {name: [samples.packs_rows] for name in ("packing", "eval_packing", "padding_free")}
    for name, cure in _IDLE_ARGUMENTS.items():
        if (value := getattr(args, name, None)) not in (getattr(type(args), name, None), *agreed.get(name, ())):
            raise HeadraceError(
                f"{name}={value!r} would be ignored, since the batches come from `pipe`. Leave it out. {cure}"
            )


def check_bases(kind: type, ours: type) -> None:
    """A sampler is never asked for, and the loaders of a class that comes after `ours` are not either."""
    bases = kind.__mro__[: kind.__mro__.index(transformers.Trainer)]
    for place, base in enumerate(bases):
        unused = _SAMPLING_METHODS + _LOADING_METHODS if place > bases.index(ours) else _SAMPLING_METHODS
        if names := [name for name in unused if name in vars(base)]:
            raise HeadraceError(
                f"{base.__name__}.{names[0]} would never be called, since `pipe` chooses the rows of each batch. "
                "Use the pipeline's shuffle and sampling settings in its place."
            )


def check_order(kind: type, ours: type) -> None:
    """A Trainer that comes before `ours` among the bases is built first, so it must pass `pipe` on."""
    for base in kind.__mro__[1 : kind.__mro__.index(ours)]:
        if issubclass(base, transformers.Trainer) and not issubclass(base, ours) and "__init__" in vars(base):
            parameters = inspect.signature(base.__init__).parameters.values()
            if not any(own.kind is own.VAR_KEYWORD for own in parameters):
                raise HeadraceError(
                    f"{base.__name__} takes no `pipe`, so Headrace's Trainer must come before it: "
                    f"class {kind.__name__}(Trainer, {base.__name__})."
                )


def check_ranks(trainer: Any, pipe: Any) -> None:
    args = trainer.args
    if args.world_size == 1 and (ranks := launcher.torch_world().size) > 1:
        raise HeadraceError(
            f"This process is one of {ranks} ranks, but the Trainer would have each train alone, on every row. "
            "Without GPUs, set use_cpu=True in the TrainingArguments, or ACCELERATE_USE_CPU=1."
        )
    if args.n_gpu > 1:
        raise HeadraceError(f"This one process would use {args.n_gpu} GPUs. Start one for each GPU, with torchrun.")
    if trainer.get_sp_size() > 1:
        raise HeadraceError(
            "DeepSpeed's sequence parallelism regroups the ranks' batches in a loader of its own, where they can be "
            "neither counted nor resumed. Write a loop over pipe.loader(), with the data-parallel rank and world_size."
        )
    if trainer.get_cp_size() > 1 and pipe.split.samples.packs_rows:
        raise HeadraceError(
            "Context parallelism drops the attention mask, so packed documents would see each other. Leave cp_size "
            "out, or give each sequence one document, with `map` and `collate`."
        )
    sharding = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    if (getattr(sharding, "pp_size", None) or 1) > 1:
        raise HeadraceError(
            "Pipeline-parallel ranks need the same rows, but the Trainer counts them as data-parallel. Write a loop "
            "over pipe.loader(), with the data-parallel rank and world_size."
        )


def check_packing(model: Any) -> None:
    """Runs a language model of transformers once, so every rank must call it, after the model has been placed."""
    if not (isinstance(model, transformers.GenerationMixin) or hasattr(model, "peft_config")):
        return
    if "position_ids" not in parameters_of(model) or looks_across_documents(model, _ROUNDING):
        raise HeadraceError(
            f"{type(model).__name__} does not keep packed documents apart by their position_ids, so each would see "
            "the one before it. Choose a model that does, such as a Llama or GPT-2, or give each sequence one "
            "document, with `map` and `collate`."
        )
