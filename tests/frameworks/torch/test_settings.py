"""Settings that the user has changed, told from the values that training has moved."""

import argparse
import copy
import dataclasses
import logging
from functools import partial

import pytest
import torch
from helpers import assert_same
from torch import nn, optim
from torch.optim import lr_scheduler as schedules

import tensorkeep as tk

# In torch 2.5, SequentialLR warns of its own use of the epoch parameter.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:The epoch parameter")


def launch(schedule=None, optimizer=optim.AdamW, frozen=False, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    model[0].requires_grad_(not frozen)
    state = {"model": model, "optimizer": optimizer(model.parameters(), **{"lr": 0.1} | options)}
    return state | ({"schedule": schedule(state["optimizer"])} if schedule else {})


def train(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](torch.ones(3)).square().sum().backward()
        state["optimizer"].step()
        if schedule := state.get("schedule"):
            schedule.step(1.0) if isinstance(schedule, schedules.ReduceLROnPlateau) else schedule.step()
    return state


def group(state):
    return state["optimizer"].param_groups[0]


def cosine(steps):
    return partial(schedules.CosineAnnealingLR, T_max=steps)


def linear(total):
    return lambda optimizer: schedules.LambdaLR(optimizer, lambda step: 1 - step / total)


def warm_up(steps, total):
    def make(optimizer):
        parts = [schedules.LinearLR(optimizer, 0.1, total_iters=steps), cosine(total)(optimizer)]
        return schedules.SequentialLR(optimizer, parts, [steps])

    return make


def from_config(total):
    args = argparse.Namespace(total=total)
    return lambda optimizer: schedules.LambdaLR(optimizer, lambda step: 1 - step / args.total)


def with_helper(total):
    def decay(step):
        return 1 - step / total if step >= 0 else decay(0)

    return lambda optimizer: schedules.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 2) * decay(step))


def by_position(total):
    return lambda optimizer: schedules.LambdaLR(optimizer, partial(lambda end, step: 1 - step / end, total))


def beneath_partial(total):
    function = partial(lambda step, floor: max(floor, 1 - step / total), floor=0)
    return lambda optimizer: schedules.LambdaLR(optimizer, function)


@dataclasses.dataclass
class Decay:
    total: int

    def __call__(self, step):
        return 1 - step / self.total


def of_object(total):
    return lambda optimizer: schedules.LambdaLR(optimizer, Decay(total))


def chain(steps):
    return lambda optimizer: schedules.ChainedScheduler(
        [schedules.LinearLR(optimizer, total_iters=steps), schedules.ExponentialLR(optimizer, 0.9)]
    )


def one_cycle(rate, steps):
    return partial(schedules.OneCycleLR, max_lr=rate, total_steps=steps)


CHANGES = {
    "a lower rate": ({}, {"lr": 0.01}, "lr was 0.1, and is now 0.01"),
    "more decay": ({}, {"weight_decay": 0.5}, "weight_decay was 0.01, and is now 0.5"),
    "other betas": ({}, {"betas": (0.9, 0.95)}, r"betas was \[0.9, 0.999\], and is now \[0.9, 0.95\]"),
    "a lower rate, scheduled": ({"schedule": cosine(9)}, {"schedule": cosine(9), "lr": 0.01}, "lr was 0.1"),
    "a longer cosine": ({"schedule": cosine(9)}, {"schedule": cosine(30)}, "T_max was 9, and is now 30"),
    "a longer lambda": ({"schedule": linear(9)}, {"schedule": linear(30)}, "total was 9, and is now 30"),
    "a lambda's config": ({"schedule": from_config(9)}, {"schedule": from_config(30)}, "args.total was 9"),
    "a lambda's helper": ({"schedule": with_helper(9)}, {"schedule": with_helper(30)}, "decay.total was 9"),
    "a lambda's argument": ({"schedule": by_position(9)}, {"schedule": by_position(30)}, "args.0 was 9"),
    "a wrapped lambda": ({"schedule": beneath_partial(9)}, {"schedule": beneath_partial(30)}, "total was 9"),
    "a callable object": ({"schedule": of_object(9)}, {"schedule": of_object(30)}, "total was 9"),
    "a longer chain": ({"schedule": chain(8)}, {"schedule": chain(40)}, "total_iters was 8"),
    "a longer part": ({"schedule": warm_up(2, 9)}, {"schedule": warm_up(2, 30)}, "T_max was 9"),
    "a longer cycle": ({"schedule": one_cycle(1, 9)}, {"schedule": one_cycle(1, 30)}, "total_steps was 9"),
    "a lower peak": ({"schedule": one_cycle(1, 9)}, {"schedule": one_cycle(0.5, 9)}, "max_lr was 1"),
}


@pytest.mark.parametrize(("old", "new", "finding"), CHANGES.values(), ids=CHANGES)
def test_a_changed_setting_raises_until_a_side_is_chosen(path, old, new, finding):
    saved = train(launch(**old), 4)
    tk.save(path, saved)
    live = launch(**new)
    with pytest.raises(tk.MismatchError, match=finding):
        tk.restore(path, live)
    assert_same(live["model"].state_dict(), launch()["model"].state_dict())

    tk.restore(path, live, settings="live")
    assert_same(live["optimizer"].state_dict()["state"], saved["optimizer"].state_dict()["state"])
    as_if_from_the_start = train(launch(**new), 4)
    for _ in range(3):
        assert group(live) | {"params": 0} == group(as_if_from_the_start) | {"params": 0}
        train(live, 1), train(as_if_from_the_start, 1)

    tk.save(path.with_name("next"), live)
    tk.restore(path.with_name("next"), launch(**new))
    with pytest.raises(tk.MismatchError):
        tk.restore(path.with_name("next"), launch(**old))


@pytest.mark.parametrize("name", [name for name in CHANGES if "lambda" not in name])
def test_the_saved_settings_give_the_unbroken_run(path, name):
    old, new, _ = CHANGES[name]
    tk.save(path, saved := train(launch(**old), 4))
    tk.restore(path, live := launch(**new), settings="saved")
    assert_same(train(live, 3)["model"].state_dict(), train(saved, 3)["model"].state_dict())


@pytest.mark.parametrize("schedule", [linear, with_helper, by_position, beneath_partial])
def test_a_variable_of_a_function_is_never_set_back(path, schedule):
    tk.save(path, train(launch(schedule(9)), 4))
    with pytest.raises(tk.MismatchError, match="only you can set back"):
        tk.restore(path, launch(schedule(30)), settings="saved")


def test_a_schedule_that_follows_a_metric_gets_the_new_rate_as_given(path):
    plateau = partial(schedules.ReduceLROnPlateau, patience=0)
    tk.save(path, train(launch(plateau), 2))
    tk.restore(path, live := launch(plateau))
    assert group(live)["lr"] == pytest.approx(0.01)
    tk.restore(path, live := launch(plateau, lr=0.5), settings="live")
    assert (group(live)["lr"], live["schedule"].best) == (0.5, 1.0)


def test_live_leaves_the_settings_that_are_the_same_where_the_run_has_moved_them(tmp_path):
    with tk.CheckpointManager(tmp_path) as manager:
        manager.resume(state := launch())
        group(state)["lr"] = 0.003
        manager.save(1, train(state, 1))
    with tk.CheckpointManager(tmp_path) as manager:
        manager.resume(live := launch(weight_decay=0.5), settings="live")
    assert (group(live)["lr"], group(live)["weight_decay"]) == (0.003, 0.5)


@pytest.mark.parametrize("is_seen_at_launch", [False, True])
def test_a_rate_that_the_loop_sets_comes_back_also_a_second_time(tmp_path, is_seen_at_launch):
    with tk.CheckpointManager(tmp_path) as manager:
        state = launch()
        if is_seen_at_launch:
            manager.resume(state)
        group(state)["lr"] = 0.003
        manager.save(1, train(state, 1))
    with tk.CheckpointManager(tmp_path) as manager:
        live = launch()
        for _ in range(2):
            manager.resume(live)
            assert group(live)["lr"] == 0.003
            group(train(live, 1))["lr"] = 0.002


def test_a_layer_that_the_run_has_unfrozen_is_unfrozen_again(tmp_path):
    with tk.CheckpointManager(tmp_path) as manager:
        manager.resume(saved := launch(frozen=True))
        train(saved, 2)["model"].requires_grad_(True)
        manager.save(3, train(saved, 1))
    with tk.CheckpointManager(tmp_path) as manager:
        manager.resume(live := launch(frozen=True))
    assert_same(train(live, 2)["model"].state_dict(), train(saved, 2)["model"].state_dict())


@pytest.mark.parametrize("choice", ["saved", "live"])
def test_a_layer_that_the_program_now_freezes(path, choice):
    tk.save(path, train(launch(), 2))
    with pytest.raises(tk.MismatchError, match="model/0/weight/requires_grad was True, and is now False"):
        tk.restore(path, live := launch(frozen=True))
    tk.restore(path, live, settings=choice)
    assert live["model"][0].weight.requires_grad == (choice == "saved")


def test_a_run_that_has_replaced_its_optimizer_resumes_into_either(tmp_path):
    with tk.CheckpointManager(tmp_path) as manager:
        manager.resume(state := launch())
        state["optimizer"] = optim.AdamW(state["model"].parameters(), lr=0.01)
        manager.save(1, train(state, 1))
    for rate in (0.1, 0.01):
        tk.restore(tmp_path, live := launch(lr=rate))
        assert group(live)["lr"] == 0.01


def test_another_schedule_of_transformers(path):
    def of(kind):
        get = pytest.importorskip("transformers").get_scheduler
        return launch(lambda optimizer: get(kind, optimizer, num_warmup_steps=1, num_training_steps=9))

    tk.save(path, train(of("linear"), 4))
    with pytest.raises(tk.MismatchError, match=r"was '_get_linear.*is now '_get_cosine"):
        tk.restore(path, live := of("cosine"))
    tk.restore(path, live, settings="live")
    assert group(live)["lr"] == group(train(of("cosine"), 4))["lr"]


def test_a_model_without_its_optimizer_may_be_frozen(path):
    tk.save(path, train(launch(), 2))
    model = launch()["model"].requires_grad_(False)
    tk.restore(path, {"model": model}, skip="^optimizer")
    assert not any(each.requires_grad for each in model.parameters())


def test_warm_starts_and_skipped_keys_are_outside_the_rule(path):
    tk.save(path, train(launch(), 2))
    tk.restore(path, live := launch(lr=0.5), skip="/lr$")
    assert group(live)["lr"] == 0.5
    tk.warm_start(path, live := launch(lr=0.5, frozen=True))
    assert not live["model"][0].weight.requires_grad


@pytest.mark.parametrize("option", ["fused", "foreach"])
def test_how_the_process_computes_stays_live(path, option):
    tk.save(path, saved := train(launch(), 2))
    tk.restore(path, live := launch(**{option: True}))
    assert group(live)[option] is True
    torch.testing.assert_close(train(live, 1)["model"].state_dict(), train(saved, 1)["model"].state_dict())


def test_every_call_that_resumes_takes_the_choice(tmp_path):
    path = tk.Checkpoint(**train(launch(), 2)).save(tmp_path / "ckpt")
    with pytest.raises(tk.MismatchError, match="settings='live'"):
        tk.Checkpoint(**launch(lr=0.5)).restore(path)
    tk.Checkpoint(**(live := launch(lr=0.5))).restore(path, settings="live")
    assert group(live)["lr"] == 0.5
    tk.save(path := tmp_path / "plain", train(launch(), 2))
    with pytest.raises(tk.MismatchError, match="settings='live'"):
        tk.load(path, launch(lr=0.5))
    assert group(tk.load(path, launch(lr=0.5), settings="saved"))["lr"] == 0.1
    with pytest.raises(ValueError, match="'saved', 'live' or None, not 'new'"):
        tk.restore(path, launch(), settings="new")


def test_a_file_without_a_record_wins_with_a_warning(tmp_path, caplog):
    saved = train(launch(), 2)
    torch.save({name: each.state_dict() for name, each in saved.items()}, tmp_path / "old.pt")
    tk.restore(tmp_path / "old.pt", live := launch(lr=0.5))
    assert group(live)["lr"] == 0.1
    assert "lr was 0.5, and the checkpoint sets it to 0.1" in caplog.text
    tk.restore(tmp_path / "old.pt", live := launch(lr=0.5), settings="live")
    assert group(live)["lr"] == 0.5


def test_replaced_fields_of_a_config_are_logged(path, caplog):
    config = dataclasses.make_dataclass("Config", ["name", "width"])
    tk.save(path, {"config": config("first", 3), "run_id": "a"})
    with caplog.at_level(logging.INFO, "tensorkeep"):
        tk.restore(path, live := {"config": config("second", 3), "run_id": "b"})
    assert live == {"config": config("first", 3), "run_id": "a"}
    assert [each.message for each in caplog.records] == [
        "config/name was 'second', and the checkpoint sets it to 'first'."
    ]


def test_the_moments_of_a_plain_file_follow_their_layers(tmp_path):
    def build(names):
        model = nn.ModuleDict({name: nn.Linear(2, 2) for name in names})
        return {"model": model, "optimizer": optim.Adam(model.parameters())}

    saved, live = build("ab"), build("ba")
    saved["model"]["a"](saved["model"]["b"](torch.ones(2))).sum().backward()
    saved["optimizer"].step()
    torch.save({name: each.state_dict() for name, each in saved.items()}, tmp_path / "old.pt")
    tk.restore(tmp_path / "old.pt", live)
    assert_same(*(copy.copy(side["optimizer"].state[side["model"]["a"].weight]) for side in (live, saved)))


@pytest.mark.parametrize(
    "other", [{"optimizer": optim.Adam}, {"schedule": partial(schedules.StepLR, step_size=1)}]
)
@pytest.mark.on_host
def test_another_class_is_refused_behind_accelerate(path, other):
    accelerate = pytest.importorskip("accelerate")

    def prepared(**options):
        state = launch(**{"schedule": cosine(9)} | options)
        return dict(zip(state, accelerate.Accelerator(cpu=True).prepare(*state.values()), strict=True))

    tk.save(path, train(prepared(), 2))
    with pytest.raises(tk.MismatchError, match="cannot use"):
        tk.restore(path, prepared(**other))


def test_a_config_that_comes_back_in_spite_of_live_settings_is_a_warning(path, caplog):
    tk.save(path, {"w": torch.ones(1), "args": argparse.Namespace(steps=100)})
    live = {"w": torch.ones(1), "args": argparse.Namespace(steps=200)}
    tk.restore(path, live, settings="live", skip="args")
    assert (live["args"].steps, caplog.messages) == (200, [])
    tk.restore(path, live, settings="live")
    assert live["args"].steps == 100
    assert "args/steps was 200, and the checkpoint sets it to 100. settings='live' does not" in caplog.text
