"""Tiny runs of Hugging Face's Trainer, with and without the mixin."""

import os
import random

import pytest
import torch
from tiny_models import tiny_gpt

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

from tensorkeep.integrations import TrainerMixin  # noqa: E402

TOKENS = torch.randint(0, 250, (20, 6), generator=torch.Generator().manual_seed(1))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]
Stock = transformers.Trainer


class Trainer(TrainerMixin, transformers.Trainer): ...


class Noisy(torch.utils.data.Dataset):
    """Draws from two of the global generators for each sample."""

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, at):
        row = TOKENS[at].roll(random.randrange(6)) + torch.randint(0, 3, (6,))
        return {"input_ids": row, "labels": row}


class Crash(Exception):
    pass


def on(event, act):
    """A callback that calls `act(args, state, control)` at one event."""
    method = lambda self, args, state, control, **others: (act(args, state, control), None)[1]  # noqa: E731
    return type("On", (transformers.TrainerCallback,), {event: method})()


def crash_after(step):
    def crash(args, state, control):
        if state.global_step == step:
            raise Crash

    return on("on_step_begin", crash)


def with_lora(model, **settings):
    peft = pytest.importorskip("peft")
    settings = {"r": 2, "target_modules": ["c_attn"], "fan_in_fan_out": True, "lora_dropout": 0.1} | settings
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


def arguments(folder, kind=transformers.TrainingArguments, **settings):
    usual = {
        "per_device_train_batch_size": 4,
        "num_train_epochs": 2,
        "learning_rate": 1e-2,
        "save_steps": 2,
        "logging_steps": 3,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    }
    return kind(os.fspath(folder), **usual | settings)


def launch(folder, cls=Trainer, *, model=tiny_gpt, data=lambda: ROWS, callbacks=(), parts=dict, **settings):
    """A trainer as a new process would make it. `parts` gives its further arguments."""
    if not torch.distributed.is_initialized():
        accelerate.state.AcceleratorState._reset_state(True)
        accelerate.state.GradientState._reset_state()
    transformers.utils.logging.disable_progress_bar()
    transformers.set_seed(0)
    trainer = cls(
        model=model(),
        args=arguments(folder, **settings),
        train_dataset=data(),
        callbacks=list(callbacks),
        **{"eval_dataset": ROWS[:2]} | parts(),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def trained(folder, cls=Trainer, *, resume=None, **options):
    trainer = launch(folder, cls, **options)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def crashed(folder, step, cls=Trainer, *, resume=None, callbacks=(), **options):
    with pytest.raises(Crash):
        trained(folder, cls, resume=resume, callbacks=[*callbacks, crash_after(step)], **options)


def steps_in(folder):
    return sorted(int(name.split("-")[1]) for name in os.listdir(folder) if name.startswith("checkpoint-"))


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def logs_of(trainer):
    names = ("step", "epoch", "loss", "eval_loss", "learning_rate", "grad_norm")
    lines = [line for line in trainer.state.log_history if "train_loss" not in line]
    return [{name: line[name] for name in names if name in line} for line in lines]


def assert_same_run(first, second):
    assert_same_weights(first.model, second.model)
    assert first.state.global_step == second.state.global_step
    assert logs_of(first) == logs_of(second)
