"""Our Trainer gives what Hugging Face's own gives on a DataLoader over the same rows, or stops with the cause."""

import json
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import headrace
from headrace.errors import HeadraceError
from headrace.loader.huggingface import STATE_FILE, Trainer
from tests.support import trainers
from tests.support.tables import write
from tests.support.trainers import CASES, SAVING, arguments_of, assert_close, our_outcome, stock_outcome, trainer_for


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return trainers.write_tables(tmp_path_factory.mktemp("trainer")) / "short"


@pytest.fixture
def make(folder, tmp_path):
    def make(case, *overrides, stock=False, options=(), **arguments):
        case = CASES[case] if isinstance(case, str) else case
        arguments = arguments_of(case, tmp_path / ("stock" if stock else "ours"), **arguments)
        return trainer_for(case, folder, case.pipe(folder, *overrides), arguments, stock=stock, **dict(options))

    return make


MARKS = {"classes": (), "packed": (), "boxes": ()}
MARKS |= dict.fromkeys(("spans", "seq2seq", "sft collated", "dpo"), pytest.mark.release)


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, pytest.mark.slow)) for name in CASES])
def test_losses_metrics_predictions_and_a_resume_are_those_of_the_stock_class(name, folder, tmp_path):
    expected = stock_outcome(name, folder, tmp_path)
    assert len(expected["loss"]) == 6
    assert_close(our_outcome(name, folder, tmp_path, **SAVING), expected)
    resumed = our_outcome(name, folder, tmp_path, resume=str(tmp_path / "checkpoint-2"))
    assert_close(resumed | {"gathered": expected["gathered"]}, expected)


def test_a_resume_restores_layers_that_are_saved_under_other_names(make, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.ViTConfig(num_labels=3, image_size=16, patch_size=8, **sizes)
    case = replace(CASES["classes"], model=lambda: transformers.ViTForImageClassification(config))
    (whole := make(case, **SAVING)).train()
    (resumed := make(case)).train(str(tmp_path / "ours/checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_dropout_evaluation_in_training_and_the_best_model_are_those_of_the_stock_class(make):
    case = replace(CASES["classes"], model=trainers.convnext(3, None, drop_path_rate=0.3))
    arguments = {"eval_on_start": True, "eval_strategy": "steps", "eval_steps": 2, **SAVING}
    arguments |= {"load_best_model_at_end": True, "greater_is_better": True}

    def history(trainer):
        found = trainers.outcome(trainer)
        losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
        return found | {"history": losses, "best": trainer.state.best_global_step}

    expected = history(make(case, stock=True, **arguments))
    assert (len(expected["history"]), expected["best"] < 6) == (5, True)
    assert_close(history(make(case, **arguments)), expected)


@pytest.mark.parametrize(
    "arguments",
    [
        {"batch_eval_metrics": True},
        {"eval_do_concat_batches": False},
        {"eval_accumulation_steps": 1, "label_names": ["labels"]},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_compute_metrics_is_called_as_the_stock_class_calls_it(make, arguments):
    def calls(stock):
        seen = []

        def metrics(results, compute_result=True):
            inputs = results.inputs["input_ids"] if hasattr(results.inputs, "keys") else results.inputs
            seen.append([results.predictions, results.label_ids, results.losses, inputs, compute_result])
            return {"calls": len(seen)}

        given = {"options": {"compute_metrics": metrics}, "include_for_metrics": ["inputs", "loss"], **arguments}
        assert make("token classes", stock=stock, **given).evaluate()["eval_calls"] == len(seen)
        return seen

    assert_close(calls(stock=False), calls(stock=True))


def test_a_collators_values_reach_the_model_and_unused_columns_do_not(make):
    def collate(samples):
        made = {name: np.array([sample[name] for sample in samples]) for name in ("label", "score")}
        return transformers.BatchEncoding(made | {"weight": np.ones(len(samples))})

    def inputs(**arguments):
        case = trainers.Case(trainers.Detector, ("data.keep=[label,score]",), collator=collate)
        return next(iter(make(case, **arguments).get_train_dataloader()))

    assert isinstance(made := inputs(), transformers.BatchEncoding)
    assert (sorted(made), made.labels.tolist()) == (["labels", "weight"], [0, 1, 2, 0, 1, 2, 0, 1])
    assert sorted(inputs(remove_unused_columns=False)) == ["labels", "score", "weight"]
    assert sorted(inputs(label_names=["score"])) == ["labels", "score", "weight"]


def test_other_pipelines_are_evaluated_and_predicted(make, folder):
    trainer, other = make("classes"), CASES["classes"].pipe(folder.parent / "stand-in", "loader.batch_size=4")
    predicted = trainer.predict(other.validation)
    assert predicted.label_ids.tolist() == [n % 3 for n in range(9)]
    loss = torch.nn.functional.cross_entropy(*map(torch.from_numpy, predicted[:2])).item()
    assert trainer.evaluate({"other": other.validation})["eval_other_loss"] == pytest.approx(loss)
    with pytest.raises(HeadraceError, match="A training pipeline"):
        trainer.predict(other)


def test_a_checkpoint_in_mid_step_resumes_at_that_step_and_only_with_its_accumulation(make, tmp_path):
    class AtSigterm(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 4:
                trainer._save_checkpoint(trainer.model, trial=None)  # as `enable_jit_checkpoint` does

    trainer = make("classes", "shuffle.enabled=true", "loader.drop_last=false", options={"callbacks": [AtSigterm]})
    whole = trainers.outcome(trainer)
    assert json.loads((tmp_path / "ours/checkpoint-4" / STATE_FILE).read_text())["step"] == 7
    assert_close(trainers.outcome(make("classes", "shuffle.enabled=true", "loader.drop_last=false"), True), whole)
    with pytest.raises(HeadraceError, match="gradient_accumulation_steps=1"):
        make("classes", "shuffle.enabled=true", "loader.drop_last=false", gradient_accumulation_steps=1).train(True)


def test_a_resume_passes_over_a_checkpoint_that_a_kill_has_cut_short(make, tmp_path):
    with pytest.raises(HeadraceError, match="no whole checkpoint"):
        make("classes").train(True)
    whole = trainers.outcome(make("classes", **SAVING))
    (tmp_path / "ours/checkpoint-6/trainer_state.json").unlink()
    assert_close(trainers.outcome(make("classes"), True), whole)
    (tmp_path / "ours/checkpoint-4" / STATE_FILE).unlink()
    with pytest.raises(HeadraceError, match="If another Trainer saved it"):
        make("classes").train(True)


def test_arguments_serve_a_second_trainer_with_another_batch_size(folder, tmp_path):
    case = CASES["classes"]
    arguments = arguments_of(case, tmp_path)
    for size in (4, 2):
        trainer = Trainer(case.model(), arguments, pipe=case.pipe(folder, f"loader.batch_size={size}"))
        assert trainer.args.train_batch_size == size


def test_lists_that_nothing_has_padded_are_refused(tmp_path):
    path = write(tmp_path / "t.parquet", {"input_ids": [[5], [6, 7]]})
    pipe = headrace.load(f"data.path={path}", "task=raw", "data.keep=[input_ids]", "loader.batch_size=2")
    with pytest.raises(HeadraceError, match="as `collate`"):
        Trainer(trainers.llama(), arguments_of(CASES["classes"], tmp_path), pipe=pipe).train()


@pytest.mark.parametrize(
    ("case", "name", "value"),
    [
        ("classes", "auto_find_batch_size", True),
        ("classes", "ignore_data_skip", True),
        ("classes", "data_seed", 5),
        ("classes", "dataloader_drop_last", True),
        ("classes", "train_sampling_strategy", "group_by_length"),
        ("classes", "per_device_eval_batch_size", 3),
        pytest.param("sft collated", "packing", True, marks=pytest.mark.slow),
        pytest.param("sft packed", "max_length", 4, marks=pytest.mark.slow),
        pytest.param("sft packed", "assistant_only_loss", True, marks=pytest.mark.slow),
        pytest.param("dpo", "precompute_ref_log_probs", True, marks=pytest.mark.slow),
    ],
)
def test_an_argument_that_would_be_ignored_is_refused(make, case, name, value):
    with pytest.raises(HeadraceError, match=f"{name}.* would be ignored"):
        make(case, **{name: value})


def test_a_sampler_that_would_be_ignored_and_labels_that_would_be_lost_are_refused(make):
    class Balanced(transformers.Trainer):
        def _get_train_sampler(self, dataset=None):
            return range(3)

    with pytest.raises(HeadraceError, match="_get_train_sampler would never be called"):
        make(replace(CASES["classes"], base=Balanced))
    with pytest.raises(HeadraceError, match="only one of their two labels"):
        make("classes", "batch_mix.mixup=0.5").train()


def test_bases_in_the_wrong_order_are_refused():
    with pytest.raises(HeadraceError, match=r"class Mine\(Trainer, Seq2SeqTrainer\)"):
        type("Mine", (transformers.Seq2SeqTrainer, Trainer), {})
    assert issubclass(type("Mine", (trainers.OwnLoss, Trainer), {}), Trainer)


@pytest.mark.parametrize("kind", ["tp", "cp"])
def test_ranks_that_split_a_model_or_a_sequence_get_the_same_rows(folder, tmp_path, kind):
    case = CASES["classes"]
    pipe, arguments = case.pipe(folder), arguments_of(case, tmp_path)
    for process in range(4):
        world = mock.patch.multiple(transformers.TrainingArguments, world_size=4, process_index=process)
        with world, mock.patch.object(transformers.Trainer, f"get_{kind}_size", return_value=2):
            trainer = Trainer(case.model(), arguments, pipe=pipe)
            assert trainer.get_total_train_batch_size(arguments) == 2 * trainers.BATCH
        assert next(iter(trainer.loader))["row_id"].tolist() == pipe.batch(0, process // 2, 2)["row_id"].tolist()


def test_parallel_modes_that_would_be_wrong_are_refused(make):
    for kind, cause in {"sp": "sequence parallelism", "cp": "documents would see each other"}.items():
        two_ranks = mock.patch.object(transformers.Trainer, f"get_{kind}_size", return_value=2)
        with two_ranks, pytest.raises(HeadraceError, match=cause):
            make("packed")
    model = trainers.llama()
    model.config.distributed_config = SimpleNamespace(pp_size=2)
    with pytest.raises(HeadraceError, match="Pipeline-parallel"):
        make("packed", options={"model": model})


def test_a_model_that_would_look_across_documents_is_refused(make):
    model = trainers.llama()
    model.model.register_forward_pre_hook(
        lambda _, args, named: (args, named | {"position_ids": None}), with_kwargs=True
    )
    for run in (Trainer.train, Trainer.evaluate):
        with pytest.raises(HeadraceError, match="does not keep packed documents apart"):
            run(make("packed", options={"model": model}))


def test_a_mask_that_would_join_packed_documents_is_refused(folder, tmp_path):
    case = CASES["packed"]
    typed = [f"data.path={folder}/train.parquet", "loader.batch_size=8", *case.settings]
    pipe = headrace.load(*typed, map=lambda sample: sample | {"attention_mask": np.ones(8, int)})
    with pytest.raises(HeadraceError, match="has an attention_mask"):
        Trainer(case.model(), arguments_of(case, tmp_path), pipe=pipe).train()


def test_the_stock_class_is_stopped_if_it_is_given_a_loader(folder, tmp_path):
    class Stock(transformers.Trainer):
        def get_train_dataloader(self):
            return pipe.loader()

        def get_eval_dataloader(self, dataset):
            return self.accelerator.prepare(pipe.validation.loader())

    case = CASES["classes"]
    pipe = case.pipe(folder)
    as_dataset = transformers.Trainer(case.model(), arguments_of(case, tmp_path), train_dataset=pipe.loader())
    stock = Stock(case.model(), arguments_of(case, tmp_path))
    for run in (stock.train, stock.evaluate, as_dataset.train):
        with pytest.raises(HeadraceError, match=r"headrace\.loader\.huggingface\.Trainer"):
            run()
