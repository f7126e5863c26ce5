"""All that accelerate prepares goes into a state as it is, and resumes bit for bit."""

import os
import socket
import sys
import warnings
from pathlib import Path

import pytest
from helpers import assert_same
from preloaded import Preloaded

import tensorkeep as tk

torch = pytest.importorskip("torch")
accelerate = pytest.importorskip("accelerate")

from torch.utils.data import DataLoader, IterableDataset  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")

RANKS = int(os.environ.get("WORLD_SIZE", 1))
LENGTH, EPOCHS = 4, 3
ROWS = torch.arange(6.0 * LENGTH * RANKS).view(-1, 3) / 24


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class Counting(IterableDataset):
    done = 0

    def __iter__(self):
        while self.done < len(ROWS):
            self.done += 1
            yield ROWS[self.done - 1]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def masked(rows):
    return torch.stack(rows) * (torch.rand(len(rows), 3) < 0.8)


def shuffled():
    return DataLoader(ROWS, 2, shuffle=True, collate_fn=masked)


CASES = {
    "shuffled": (shuffled, {}),
    "seedable": (shuffled, {"use_seedable_sampler": True, "data_seed": 1}),
    "dispatched": (shuffled, {"dispatch_batches": True}),
    "stateful": (shuffled, {"use_stateful_dataloader": True}),
    "stateful in order": (lambda: DataLoader(ROWS, 2), {"use_stateful_dataloader": True}),
    "stream": (lambda: DataLoader(Stream(), 2, collate_fn=masked), {}),
    "sharded stream": (lambda: DataLoader(Stream(), 2), {"dispatch_batches": False}),
    "stateful masks": (
        lambda: DataLoader(Counting(), 2, collate_fn=masked),
        {"use_stateful_dataloader": True},
    ),
    "stateful stream": (lambda: DataLoader(Counting(), 2), {"use_stateful_dataloader": True}),
}
CERTAIN = {
    "in order": (lambda: DataLoader(ROWS, 2), {}),
    "seedable": (lambda: DataLoader(ROWS, 2, shuffle=True), {"use_seedable_sampler": True, "data_seed": 1}),
    "dispatched": (lambda: DataLoader(ROWS, 2), {"dispatch_batches": True}),
    "stateful": CASES["stateful in order"],
    "stateful stream": CASES["stateful stream"],
}


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


def build(case, seed, wrap=lambda loader: loader):
    torch.manual_seed(seed)
    accelerate.state.GradientState._reset_state()
    config = accelerate.DataLoaderConfiguration(**case[1])
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3, dataloader_config=config)
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    parts = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2), case[0]())
    state = dict(zip(("model", "optimizer", "schedule", "data"), parts, strict=True))
    torch.manual_seed(seed + 99 * accelerator.process_index)
    scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2)
    state["optimizer"].scaler = accelerator.scaler = scaler  # as mixed_precision="fp16" does on a GPU
    state["optimizer"]._accelerate_step_called = False
    state["optimizer"]._optimizer_original_step_method = optimizer.step
    state["optimizer"]._optimizer_patched_step_method = accelerate.optimizer.patch_optimizer_step(
        state["optimizer"], optimizer.step
    )
    return accelerator, state | {"data": wrap(state["data"]), "scaler": scaler, "rng": tk.RandomState()}


def train(accelerator, state, step, after_step=lambda step: None):
    seen = []
    while step < LENGTH * EPOCHS:
        for batch in state["data"]:
            with accelerator.accumulate(state["model"]):
                accelerator.backward(state["model"](batch).square().mean())
                state["optimizer"].step()
                state["schedule"].step()
                state["optimizer"].zero_grad()
            seen.append(batch.tolist())
            after_step(step := step + 1)
    return seen, [state[name].state_dict() for name in ("model", "schedule", "scaler")]


def assert_resumes(case, folder, *, is_met_first, stops=(1, 3, 4, 6, 8, 11), **options):
    expected = train(*build(case, 0), 0)
    accelerator, state = build(case, 0, **options)
    if is_met_first:
        with tk.CheckpointManager(folder / "run", distributed=RANKS > 1) as manager:
            manager.resume(state)

    def save(step):
        if step in stops:
            tk.save(folder / str(step), state, distributed=RANKS > 1)

    assert_same(train(accelerator, state, 0, save), expected)
    for step in stops:
        accelerator, state = build(case, step, **options)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*may not resume")
            tk.restore(folder / str(step), state, distributed=RANKS > 1)
            seen, end = train(accelerator, state, step)
        assert seen == expected[0][step:], f"{folder.name} from step {step}"
        assert_same(end, expected[1], f"{folder.name} from step {step}")


@pytest.mark.parametrize("name", CASES)
def test_a_bare_loader_that_a_resume_has_met(name, tmp_path):
    assert_resumes(CASES[name], tmp_path, is_met_first=True)


@pytest.mark.parametrize("name", CERTAIN)
def test_a_bare_loader_of_a_certain_order_that_is_first_met_in_mid_epoch(name, tmp_path):
    assert_resumes(CERTAIN[name], tmp_path, is_met_first=False, stops=(5, 7, 8, 10))


def test_an_unseen_epoch_of_a_random_order_is_refused_with_the_cure(path):
    _, state = build(CASES["shuffled"], 0)
    for _ in state["data"]:
        with pytest.raises(tk.UnsupportedError, match=r"'data'.*ResumableLoader"):
            tk.save(path, state)
    tk.save(path, state)
    expected = [*state["data"]]
    tk.restore(path, state := build(CASES["shuffled"], 1)[1])
    assert_same([*state["data"]], expected)


def test_an_unseen_epoch_that_was_left_is_refused_too(path):
    _, state = build(CASES["shuffled"], 0)
    next(iter(state["data"]))
    with pytest.raises(tk.UnsupportedError, match="ResumableLoader"):
        tk.save(path, state)


def test_an_unseen_epoch_warns_of_its_augmentation(path):
    batches = iter((state := build(CASES["seedable"], 0)[1])["data"])
    next(batches)
    tk.save(path, state)
    tk.restore(path, state := build(CASES["seedable"], 0)[1])
    with pytest.warns(UserWarning, match="augmentation will differ"):
        assert len([*state["data"]]) == LENGTH - 1


def test_a_loop_still_begins_a_bare_loader_anew(path):
    _, state = build(CERTAIN["in order"], 0)
    tk.save(path, state)
    next(iter(state["data"]))
    assert len([*state["data"]]) == LENGTH
    assert isinstance(state["data"], DataLoader)


def test_the_own_state_of_a_stateful_loader_still_restores(path):
    _, state = build(CERTAIN["stateful"], 0)
    next(batches := iter(state["data"]))

    class Own:
        state_dict, load_state_dict = state["data"].state_dict, None

    tk.save(path, {"data": Own()})
    loader = build(CERTAIN["stateful"], 0)[1]["data"]
    tk.restore(path, {"data": loader})
    assert_same([*loader], [*batches])


@pytest.mark.processes
def test_two_ranks(tmp_path):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = str(listener.getsockname()[1])
    job = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    job |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    variables = [job | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    ranks = Preloaded("torch", "torch._dynamo").run_together(["-m", __name__, tmp_path], variables)
    assert [rank.returncode for rank in ranks] == [0, 0], "".join(rank.stderr for rank in ranks)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*set_vital")
    for name, case in CASES.items():
        assert_resumes(case, Path(sys.argv[1], name), is_met_first=True, stops=(4, 7))
    for name in ("shuffled", "stateful stream"):
        case, wrapped = CASES[name], Path(sys.argv[1], f"wrapped {name}")
        assert_resumes(case, wrapped, is_met_first=False, stops=(5,), wrap=tk.ResumableLoader)
    del CERTAIN["stateful stream"]  # Its state is no use when one rank fetches for all.
    for name, case in CERTAIN.items():
        assert_resumes(case, Path(sys.argv[1], f"unseen {name}"), is_met_first=False, stops=(7,))
