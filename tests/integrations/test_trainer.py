"""`TrainerMixin` resumes exactly, and `TrainingArguments` keep their meaning."""

import fnmatch
import json
import os
import pickle
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
from held_saves import held_back
from tiny_models import byte_tokenizer, tiny_gpt
from trainers import (
    ROWS,
    TOKENS,
    Noisy,
    Stock,
    Trainer,
    arguments,
    assert_same_run,
    assert_same_weights,
    crashed,
    launch,
    logs_of,
    on,
    steps_in,
    trained,
    transformers,
    with_lora,
)

import tensorkeep as tk
from tensorkeep.integrations import TrainerMixin


def stream(rows=10, shuffled=False):
    datasets = pytest.importorskip("datasets")
    tokens = TOKENS[:rows].tolist()
    found = datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens}).to_iterable_dataset(2)
    return found.shuffle(seed=1, buffer_size=4) if shuffled else found


def bert():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=260, **sizes))


def mixtral():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_local_experts": 2}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=260, **sizes, **heads))


def masking():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"mask_token": "[MASK]", "pad_token": "[PAD]"})
    return {"data_collator": transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5)}


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(6, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())

    def forward(self, input_ids, labels):
        return {"loss": (self.layers(input_ids / 250) - labels[:, :4] / 250).square().mean()}


def lora_with_more():
    """Its layer norm is trained outside the adapter, so the adapter's file lacks it."""
    model = with_lora(tiny_gpt())
    model.base_model.model.transformer.ln_f.requires_grad_(True)
    return model


def drawing(event):
    return [on(event, lambda *_: torch.rand(1))]


RUNS = {
    "dropout": {},
    "accumulation": {"gradient_accumulation_steps": 2, "num_train_epochs": 3},
    "random transforms": {"data": Noisy, "gradient_accumulation_steps": 2},
    "masking": {"model": bert, "parts": masking, "data": lambda: [{"input_ids": row} for row in TOKENS]},
    "stream": {"data": stream, "max_steps": 8},
    "shuffled stream": {"data": lambda: stream(12, True), "max_steps": 5, "gradient_accumulation_steps": 2},
    "evaluation by epoch": {"eval_strategy": "epoch", "save_steps": 5, "max_steps": 12},
    "saves by epoch": {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 2.5},
    "plateau": {
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
        "eval_strategy": "epoch",
        "save_steps": 5,
        "num_train_epochs": 3,
    },
    "grouped by length": {"train_sampling_strategy": "group_by_length", "save_steps": 3},
    "callbacks that draw": {
        "callbacks": [*drawing("on_train_begin"), *drawing("on_epoch_end")],
        "save_steps": 5,
    },
    "short epochs": {
        "callbacks": [on("on_step_end", lambda _, s, c: setattr(c, "should_epoch_stop", s.global_step == 2))]
    },
    "LoRA": {"model": lora_with_more, "save_steps": 4},
    "fused experts": {"model": mixtral, "save_steps": 4},
    "plain module": {"model": Plain, "save_steps": 4},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*(exactly|Passing over)")
@pytest.mark.parametrize("name", RUNS)
def test_resume_from_any_checkpoint_ends_as_the_stock_trainer_does(tmp_path, name):
    options = {"save_steps": 2} | RUNS[name]
    stock = trained(tmp_path / "stock", Stock, **options | {"save_strategy": "no"})
    assert_same_run(trained(tmp_path / "whole", **options), stock)
    assert steps_in(tmp_path / "whole")
    for step in steps_in(tmp_path / "whole"):
        resumed = trained(tmp_path / str(step), resume=tmp_path / f"whole/checkpoint-{step}", **options)
        assert_same_run(resumed, stock)


@pytest.mark.processes
def test_transforms_in_workers_resume_exactly(tmp_path):
    options = {"data": Noisy, "dataloader_num_workers": 1}
    crashed(tmp_path / "a", 7, **options)
    assert_same_run(trained(tmp_path / "a", resume=True, **options), trained(tmp_path / "b", **options))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_run_that_crashes_again_and_again(tmp_path, seed):
    draw = random.Random(seed)
    options = {
        "data": draw.choice([Noisy, stream]),
        "gradient_accumulation_steps": draw.randint(1, 3),
        "save_steps": draw.randint(1, 3),
        "save_total_limit": draw.choice([None, 1, 2]),
        "max_steps": 9,
    }
    for step in sorted(draw.sample(range(9), 3)):
        crashed(tmp_path / "a", step, resume=True, **options)
    assert_same_run(trained(tmp_path / "a", resume=True, **options), trained(tmp_path / "b", **options))


def test_nothing_is_unpickled(tmp_path, monkeypatch):
    crashed(tmp_path, 3)
    for owner, name in [(torch, "load"), (pickle, "load"), (pickle, "loads"), (pickle, "Unpickler")]:
        monkeypatch.setattr(owner, name, None)
    assert trained(tmp_path, resume=True).state.global_step == 10


@pytest.mark.parametrize("name", ["dropout", "accumulation", "stream", "fused experts"])
def test_stock_checkpoint_resumes(tmp_path, name):
    options = RUNS[name] | {"save_steps": 4}
    crashed(tmp_path / "a", 5, Stock, **options)
    resumed = trained(tmp_path / "a", resume=True, **options)
    assert_same_weights(resumed.model, trained(tmp_path / "b", Stock, **options).model)


def test_longer_run_and_new_rate_take_effect(tmp_path):
    trained(tmp_path, num_train_epochs=1)
    resumed = trained(tmp_path, resume=True, num_train_epochs=2, learning_rate=1.0, logging_steps=1)
    assert resumed.state.global_step == 10
    assert [line["learning_rate"] for line in logs_of(resumed)[1:]] == pytest.approx([0.5, 0.2])


def seen_rows(trainer):
    rows = []
    trainer.model.register_forward_pre_hook(
        lambda _, args, inputs: rows.extend(inputs["input_ids"].tolist()), with_kwargs=True
    )
    return rows


@pytest.mark.parametrize(("size", "steps"), [(2, 18), (8, 7)])
def test_other_batch_size_goes_on_with_the_samples_that_are_left(tmp_path, size, steps):
    whole = launch(tmp_path / "whole")
    expected = seen_rows(whole)
    whole.train()
    resumed = launch(tmp_path / "a", per_device_train_batch_size=size)
    rows = seen_rows(resumed)
    with pytest.warns(UserWarning, match="after its first 8 samples"):
        resumed.train(tmp_path / "whole/checkpoint-2")
    assert rows == expected[8:]
    assert (resumed.state.global_step, resumed.state.max_steps) == (steps, steps)


def test_other_batch_size_still_reaches_max_steps(tmp_path):
    crashed(tmp_path, 4, max_steps=10)
    with pytest.warns(UserWarning, match="are now 2 on 1"):
        assert (
            trained(tmp_path, resume=True, max_steps=10, per_device_train_batch_size=2).state.global_step
            == 10
        )


def test_other_data_in_mid_epoch_is_refused_unless_it_is_not_skipped(tmp_path):
    crashed(tmp_path, 2)
    for other in (ROWS[:16], [{name: row[name] + 1 for name in row} for row in ROWS]):
        with pytest.raises(tk.MismatchError, match="ignore_data_skip"):
            trained(tmp_path, resume=True, data=lambda: other)  # noqa: B023
    assert (
        trained(tmp_path, resume=True, data=lambda: ROWS[:16], ignore_data_skip=True).state.global_step == 8
    )


def test_other_model_is_refused(tmp_path):
    crashed(tmp_path, 2)
    with pytest.raises(tk.MismatchError, match="wte"):
        trained(tmp_path, resume=True, model=lambda: tiny_gpt(n_embd=8))


def test_adapter_checkpoint_is_small_and_knows_its_base(tmp_path):
    trainer = trained(tmp_path, model=lambda: with_lora(tiny_gpt()))
    with tk.open(tmp_path) as source:
        assert {key.split("/")[-3] for key in source if key.startswith("model/")} == {"lora_A", "lora_B"}
    transformers.set_seed(0)
    loaded = pytest.importorskip("peft").PeftModel.from_pretrained(tiny_gpt(), tmp_path / "checkpoint-10")
    assert_same_weights(loaded, trainer.model)
    with pytest.raises(tk.MismatchError, match="another base model"):
        trained(tmp_path, resume=True, model=lambda: (torch.rand(1), with_lora(tiny_gpt()))[1])


def test_base_that_training_changes_is_stored(tmp_path):
    def run(folder, **options):
        trainer = launch(folder, model=lambda: with_lora(tiny_gpt()))
        weight = trainer.model.base_model.model.transformer.wpe.weight
        trainer.add_callback(on("on_step_end", lambda *_: weight.data.mul_(0.9)))
        trainer.train(**options)
        return trainer

    whole = run(tmp_path / "a")
    assert_same_run(run(tmp_path / "b", resume_from_checkpoint=tmp_path / "a/checkpoint-4"), whole)


@pytest.mark.parametrize("model", [tiny_gpt, mixtral])
def test_folder_has_the_stock_files_of_the_model(tmp_path, model):
    parts = lambda: {"processing_class": byte_tokenizer(), "data_collator": torch.utils.data.default_collate}  # noqa: E731
    trainer = trained(tmp_path / "a", model=model, parts=parts, max_steps=2)
    trained(tmp_path / "b", Stock, model=model, parts=parts, max_steps=2)
    ours, stock = (tmp_path / name / "checkpoint-2" for name in "ab")
    assert set(os.listdir(ours)) ^ set(os.listdir(stock)) == {
        "tensorkeep",
        "tensorkeep.json",
        "rng_state.pth",
    }
    assert_same_weights(type(trainer.model).from_pretrained(ours), trainer.model)
    assert set(tk.open(ours / "model.safetensors")) == set(tk.open(stock / "model.safetensors"))


def test_weights_are_stored_once(tmp_path):
    trained(tmp_path, max_steps=2)
    with tk.open(tmp_path / "checkpoint-2/tensorkeep") as state:
        assert not [key for key, entry in state.items() if key.startswith("model/") and entry.is_tensor]


def test_save_is_written_in_the_background(tmp_path):
    seen = []

    def look(args, state, control):
        if state.global_step == 3:
            seen.append(steps_in(tmp_path))
            holding.__exit__(None, None, None)

    (holding := held_back()).__enter__()
    trainer = trained(tmp_path, max_steps=4, callbacks=[on("on_step_end", look)])
    assert (seen, steps_in(tmp_path)) == ([[]], [2, 4])
    assert_same_run(trained(tmp_path / "b", resume=tmp_path / "checkpoint-2", max_steps=4), trainer)


def test_failed_background_save_stops_training_and_leaves_nothing(tmp_path, monkeypatch):
    crashed(tmp_path, 2)

    def fail(descriptor):
        raise OSError(28, "No space left on device")

    breaks = on("on_train_begin", lambda *_: monkeypatch.setattr(os, "fsync", fail))
    with pytest.raises(OSError, match="No space"):
        trained(tmp_path, resume=True, callbacks=[breaks])
    assert os.listdir(tmp_path) == ["checkpoint-2"]


# The logits spread as the model learns, so an early step is the best.
BEST = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "load_best_model_at_end": True,
    "parts": lambda: {"compute_metrics": lambda found: {"spread": float(found.predictions.std())}},
    "metric_for_best_model": "spread",
    "greater_is_better": False,
}


@pytest.mark.parametrize(
    "options",
    [
        {"save_total_limit": 2},
        {"save_total_limit": 1, **BEST},
        {"save_total_limit": 3, **BEST, "model": lambda: with_lora(tiny_gpt())},
        {"save_total_limit": 2, **BEST, "save_only_model": True},
        {**BEST, "save_strategy": "best", "metric_for_best_model": "loss"},
        {"save_steps": 0.4},
    ],
    ids=lambda options: " ".join(options),
)
def test_the_same_checkpoints_stay_as_with_the_stock_trainer(tmp_path, options):
    ours, stock = trained(tmp_path / "a", **options), trained(tmp_path / "b", Stock, **options)
    assert sorted(os.listdir(tmp_path / "a")) == sorted(os.listdir(tmp_path / "b"))
    assert_same_run(ours, stock)
    for step in steps_in(tmp_path / "a"):
        first, second = (
            json.loads((tmp_path / f"{name}/checkpoint-{step}/trainer_state.json").read_text())
            for name in "ab"
        )
        best = second["best_model_checkpoint"]
        assert first["best_model_checkpoint"] == (best and best.replace("/b/", "/a/"))


def test_best_model_from_before_a_crash_is_loaded_and_checked(tmp_path):
    crashed(tmp_path / "a", 7, **BEST)
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    resumed = trained(tmp_path / "a", resume=True, **BEST)
    assert_same_run(resumed, trained(tmp_path / "b", Stock, **BEST))
    assert resumed.state.best_global_step == 2
    with open(tmp_path / "copy/checkpoint-2/model.safetensors", "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"bad!")
    with pytest.raises(tk.CorruptError, match=r"model\.safetensors fails its checksum"):
        trained(tmp_path / "copy", resume=True, **BEST)


def test_checkpoint_of_only_the_model_is_not_resumed(tmp_path):
    trained(tmp_path, save_only_model=True, max_steps=2)
    assert {key.split("/")[0] for key in tk.open(tmp_path)} == {"model"}
    with pytest.raises(tk.UnsupportedError, match="save_only_model"):
        trained(tmp_path, resume=True)


def test_callback_finds_the_checkpoint_and_may_write_into_it(tmp_path):
    def add(args, state, control):
        folder = tmp_path / f"checkpoint-{state.global_step}"
        tk.verify(folder)
        (folder / "extra.txt").write_text("mine")
        (folder / "training_args.bin").unlink()
        trainer.model.save_pretrained(folder)

    trainer = launch(tmp_path, callbacks=[on("on_save", add)], max_steps=4)
    trainer.train()
    tk.verify(tmp_path)
    assert_same_run(trained(tmp_path / "b", resume=tmp_path / "checkpoint-2", max_steps=4), trainer)
    (tmp_path / "checkpoint-4/extra.txt").write_text("mind")
    with pytest.raises(tk.CorruptError, match=r"extra\.txt"):
        tk.verify(tmp_path)


def test_files_that_are_put_there_before_the_save_stay(tmp_path):
    def add(args, state, control):
        (tmp_path / "checkpoint-2/samples").mkdir(parents=True)
        (tmp_path / "checkpoint-2/samples/a.txt").write_text("mine")

    trained(tmp_path, callbacks=[on("on_train_begin", add)], max_steps=2)
    assert (tmp_path / "checkpoint-2/samples/a.txt").read_text() == "mine"
    tk.verify(tmp_path)


class WithAverage(Stock):
    """Keeps state of its own through the hooks, and saves other weights than it trains."""

    count = 0

    def training_step(self, *arguments, **options):
        self.count += 1
        return super().training_step(*arguments, **options)

    def _save_optimizer_and_scheduler(self, folder):
        super()._save_optimizer_and_scheduler(folder)
        with open(f"{folder}/count", "w") as file:
            file.write(str(self.count))

    def _load_optimizer_and_scheduler(self, folder):
        super()._load_optimizer_and_scheduler(folder)
        with open(f"{folder}/count") as file:
            self.count = int(file.read())

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        open(f"{self.args.output_dir}/checkpoint-{self.state.global_step}/done", "w").close()

    def save_model(self, *arguments, **options):
        weight = self.model.transformer.wpe.weight.data
        weight.neg_()
        super().save_model(*arguments, **options)
        weight.neg_()


@pytest.mark.parametrize("bases", [(TrainerMixin, WithAverage), (WithAverage, TrainerMixin)])
def test_subclass_keeps_its_own_hooks(tmp_path, bases):
    cls = type("Mine", bases, {})
    crashed(tmp_path / "a", 5, cls)
    resumed = trained(tmp_path / "a", cls, resume=True)
    assert_same_run(resumed, trained(tmp_path / "b", WithAverage))
    assert resumed.count == 10
    last = tmp_path / "a/checkpoint-10"
    assert {"done", "tensorkeep.json"} <= set(os.listdir(last))
    saved = type(resumed.model).from_pretrained(last).transformer.wpe.weight
    assert torch.equal(saved, -resumed.model.transformer.wpe.weight)


def test_save_after_sigterm_goes_on_with_the_right_samples(tmp_path):
    whole = launch(tmp_path / "whole")
    expected = seen_rows(whole)
    whole.train()

    def save_within_step(args, state, control):
        if state.global_step == 3:
            trainer._save_checkpoint(trainer.model, trial=None)
            assert steps_in(tmp_path / "a") == [2, 3]
            control.should_training_stop = True

    trainer = launch(tmp_path / "a", callbacks=[on("on_step_begin", save_within_step)], save_steps=2)
    trainer.train()
    rows = seen_rows(resumed := launch(tmp_path / "a"))
    with pytest.warns(UserWarning, match="within a step"):
        resumed.train(tmp_path / "a/checkpoint-3")
    assert rows == expected[12:]


def test_sft_trainer_resumes_exactly(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    class SFT(TrainerMixin, trl.SFTTrainer): ...

    def run(folder, cls, resume=None):
        transformers.set_seed(0)
        trainer = cls(
            with_lora(tiny_gpt()),
            arguments(folder, trl.SFTConfig, bf16=False, max_length=16, max_steps=4),
            train_dataset=datasets.Dataset.from_dict({"text": [f"Line {number}" for number in range(10)]}),
            processing_class=byte_tokenizer(),
        )
        trainer.train(resume)
        return trainer

    stock = run(tmp_path / "stock", trl.SFTTrainer)
    run(tmp_path / "a", SFT)
    assert (tmp_path / "a/README.md").exists()
    assert_same_run(resumed := run(tmp_path / "b", SFT, tmp_path / "a/checkpoint-2"), stock)
    tokens = [[line.get("num_tokens") for line in each.state.log_history] for each in (resumed, stock)]
    assert (tokens[0], any(tokens[0])) == (tokens[1], True)


@pytest.mark.parametrize("strategy", ["every_save", "all_checkpoints", "end"])
def test_what_is_pushed_is_whole(tmp_path, monkeypatch, strategy):
    run, hub = tmp_path / "run", tmp_path / "hub"
    (run / "_tensorkeep-of-another-job").mkdir(parents=True)
    (run / "_tensorkeep-of-another-job/model.safetensors").touch()

    def upload_folder(folder_path, path_in_repo="", ignore_patterns=(), **others):
        ignore = lambda _, names: [n for n in names if any(fnmatch.fnmatch(n, p) for p in ignore_patterns)]  # noqa: E731
        shutil.copytree(folder_path, hub / path_in_repo, ignore=ignore, dirs_exist_ok=True)
        assert_same_weights(type(trainer.model).from_pretrained(hub / path_in_repo), trainer.model)
        return SimpleNamespace(done=lambda: True)

    client = SimpleNamespace(
        create_repo=lambda name, **_: SimpleNamespace(repo_id=name), upload_folder=upload_folder
    )
    monkeypatch.setattr(transformers.trainer, "hf_api", lambda: client)
    trainer = launch(run, push_to_hub=True, hub_strategy=strategy, max_steps=4)
    trainer.train()
    assert hub.exists() == (strategy != "end")
    trainer.push_to_hub()
    assert not list(hub.glob("_*"))
    assert steps_in(hub) == ([2, 4] if strategy == "all_checkpoints" else [])
    for step in steps_in(hub):
        tk.verify(hub / f"checkpoint-{step}")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda trainer: setattr(trainer.args, "deepspeed", "zero3.json"), "DeepSpeed"),
        (lambda trainer: setattr(trainer.args, "save_on_each_node", True), "save_on_each_node"),
        (
            lambda trainer: setattr(
                trainer.accelerator.state, "fsdp_plugin", SimpleNamespace(fsdp_version=1)
            ),
            "FSDP1",
        ),
    ],
)
def test_what_cannot_be_served_is_refused_at_the_start(tmp_path, change, cause):
    change(trainer := launch(tmp_path))
    with pytest.raises(tk.UnsupportedError, match=cause):
        trainer.train()
    assert trainer.state.global_step == 0


def test_release_without_a_needed_method_is_refused(tmp_path, monkeypatch):
    trainer = launch(tmp_path)
    monkeypatch.delattr(Stock, "_init_training_state")
    with pytest.raises(
        tk.UnsupportedError, match=f"transformers {transformers.__version__}.*_init_training_state"
    ):
        trainer.train()


def test_trainer_can_train_twice_and_load_a_checkpoint_between(tmp_path):
    trainer = trained(tmp_path, max_steps=4)
    assert type(trainer) is Trainer
    trainer._load_from_checkpoint(str(tmp_path / "checkpoint-2"))
    assert_same_weights(trainer.model, type(trainer.model).from_pretrained(tmp_path / "checkpoint-2"))
    trainer.args.max_steps = 6
    assert trainer.train(resume_from_checkpoint=True).global_step == 6
