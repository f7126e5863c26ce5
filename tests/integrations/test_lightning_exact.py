"""A Lightning run that is resumed from any of its checkpoints ends as the unbroken run, bit for bit."""

import os
import random
import runpy
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, assert_same
from preloaded import Preloaded

import tensorkeep as tk

torch = pytest.importorskip("torch")
L = pytest.importorskip("lightning")

from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint  # noqa: E402
from torch.utils.data import DataLoader, IterableDataset  # noqa: E402
from torchdata.stateful_dataloader import StatefulDataLoader  # noqa: E402

from tensorkeep.integrations import LightningCheckpointIO  # noqa: E402

from .test_lightning import free_port  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*(set_vital|multi-threaded)")

ROWS = torch.arange(24.0).view(8, 3) / 24
INEXACT = "may not go on exactly"


class Noisy:
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + (torch.rand(()) + random.random() + np.random.rand()) / 9


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in torch.randperm(len(ROWS)))


class Counting(IterableDataset):
    done = 0

    def __iter__(self):
        while self.done < len(ROWS):
            self.done += 1
            yield Noisy()[self.done - 1]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class ByEpoch:
    """A sampler whose epoch cannot be read back, and whose state does not work."""

    _number = 0

    def set_epoch(self, number):
        self._number = number

    def __len__(self):
        return len(ROWS)

    def __iter__(self):
        return iter(np.random.default_rng(self._number).permutation(len(ROWS)).tolist())

    state_dict = load_state_dict = None


def shuffled(kind=DataLoader, **options):
    return kind(Noisy(), 2, shuffle=True, **options)


class Net(L.LightningModule):
    """Everything in it draws random numbers, and its rate follows logged values."""

    def __init__(self, data, monitor="val"):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 1))
        self.data, self.monitor, self.seen = data, monitor, []

    def train_dataloader(self):
        return self.data()

    def val_dataloader(self):
        return DataLoader(Noisy(), 4, shuffle=True, generator=torch.Generator().manual_seed(1))

    def training_step(self, batch, index):
        batch = torch.cat(list(batch.values())) if isinstance(batch, dict) else batch
        loss = (self.body(batch) - random.random()).square().mean()
        self.seen.append((self.current_epoch, index, batch.tolist(), loss.item()))
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=2, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("val", batch[0, 0] + torch.rand(()), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return [optimizer], [{"scheduler": plateau, "monitor": self.monitor}]


class Hooked(Net):
    """Its hooks run after `ModelCheckpoint`'s, and change what is stored."""

    def __init__(self, data):
        super().__init__(data)
        self.register_buffer("average", torch.zeros(()))

    def on_train_batch_end(self, outputs, batch, index):
        self.average += outputs["loss"] + batch.sum() + index + torch.rand(())

    def on_train_start(self):
        torch.rand(1)

    def on_validation_end(self):
        self.average += 0 if self.trainer.sanity_checking else torch.rand(())

    def on_train_epoch_end(self):
        self.average += torch.rand(())


def fit(folder, data=shuffled, *, start=None, net=Net, saving=None, plugin=True, extra=(), **options):
    rank = int(os.environ.get("LOCAL_RANK", 0))
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(rank + 9 * bool(start))
    saving = {"every_n_train_steps": 1} if saving is None else saving
    trainer = L.Trainer(
        **{"max_epochs": 2, "logger": False, "enable_progress_bar": False, **options},
        accelerator="cpu",
        enable_model_summary=False,
        enable_checkpointing=bool(folder),
        callbacks=[
            *extra,
            *([ModelCheckpoint(folder, "{step:02}", save_top_k=-1, **saving)] if folder else []),
        ],
        plugins=[LightningCheckpointIO(**({} if plugin is True else plugin))] if plugin else [],
    )
    trainer.fit(net(data), ckpt_path=start)
    return trainer


def outcome(trainer):
    return [
        trainer.lightning_module.state_dict(),
        trainer.lr_scheduler_configs[0].scheduler.state_dict(),
        [trainer.global_step, trainer.current_epoch, trainer.fit_loop.total_batch_idx],
        [trainer.fit_loop.epoch_loop._batches_that_stepped, torch.get_rng_state(), random.getstate()],
    ]


def assert_resumes(start, expected, seen, folder=None, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(may not|not resumable)")
        resumed = fit(folder, start=start, **options)
    rest = resumed.lightning_module.seen
    assert rest == seen[len(seen) - len(rest) :], start
    assert_same(outcome(resumed), expected)


def assert_all_resume(folder, every=1, **options):
    expected = outcome(fit(None, plugin=False, **options))
    unbroken = fit(folder / "first", **options)
    assert_same(outcome(unbroken), expected)
    seen, saved = unbroken.lightning_module.seen, sorted((folder / "first").iterdir())
    assert len(saved) > 1
    for start in saved[:-1][::-every]:
        assert_resumes(start, expected, seen, **options)
    assert_resumes(saved[0], expected, seen, folder / "second", **options)
    assert_resumes(min((folder / "second").iterdir()), expected, seen, **options)


CASES = {
    "every step": {},
    "every epoch": {"saving": {}, "max_epochs": 3},
    "hooks": {"net": Hooked, "val_check_interval": 2, "enable_progress_bar": True},
    "hooks, after validation": {"net": Hooked, "val_check_interval": 2, "saving": {}},
    "within an accumulation": {
        "accumulate_grad_batches": 2,
        "val_check_interval": 3,
        "max_epochs": 3,
        "saving": {},
    },
    "scheduled accumulation": {"extra": [GradientAccumulationScheduler({0: 2})]},
    "monitored training loss": {"net": lambda data: Net(data, "loss"), "limit_val_batches": 0},
    "by steps": {"max_epochs": -1, "max_steps": 7, "limit_train_batches": 3},
    "own generator": {"data": lambda: shuffled(generator=torch.Generator().manual_seed(3))},
    "own sampler": {"data": lambda: DataLoader(Noisy(), 2, sampler=ByEpoch())},
    "reloaded": {
        "data": lambda: DataLoader(torch.rand(4, 3), 2, shuffle=True),
        "reload_dataloaders_every_n_epochs": 2,
        "max_epochs": 3,
    },
    "stream": {"data": lambda: DataLoader(Stream(), 2)},
    "cycled": {
        "data": lambda: {"long": DataLoader(Noisy(), 1, shuffle=True), "short": DataLoader(Noisy(), 3, True)},
        "max_epochs": 1,
    },
    "resumable": {"data": lambda: tk.ResumableLoader(shuffled())},
    "resumable stream": {"data": lambda: tk.ResumableLoader(DataLoader(Stream(), 2))},
    "resumable and plain": {"data": lambda: {"a": tk.ResumableLoader(shuffled()), "b": shuffled()}},
    "torchdata": {"data": lambda: shuffled(StatefulDataLoader)},
    "torchdata stream": {"data": lambda: StatefulDataLoader(Counting(), 2)},
}


@pytest.mark.parametrize("name", CASES)
def test_it_resumes_from_every_checkpoint(name, tmp_path):
    assert_all_resume(tmp_path, **CASES[name])


@pytest.mark.processes
def test_workers_get_their_seeds_again(tmp_path):
    assert_all_resume(tmp_path, every=3, data=lambda: shuffled(num_workers=1))


@pytest.mark.processes
def test_persistent_workers_keep_the_order_and_warn_of_augmentation(tmp_path):
    def data():
        return DataLoader(ROWS, 2, shuffle=True, num_workers=1, persistent_workers=True)

    expected = outcome(fit(tmp_path, data))
    assert_same(outcome(fit(None, data, start=tmp_path / "step=02.ckpt")), expected)
    with pytest.warns(UserWarning, match="persistent workers"):
        assert_same(outcome(fit(None, data, start=tmp_path / "step=05.ckpt")), expected)


class Acting(L.Callback):
    def __init__(self, hook, step, act):
        setattr(self, hook, lambda trainer, *_: act(trainer) if trainer.global_step == step else None)


def interrupt(_):
    raise InterruptedError


@pytest.mark.parametrize(
    "how", ["max_steps", "max_epochs", "should_stop", "on_train_batch_start", "on_validation_batch_end"]
)
def test_a_run_that_was_ended_goes_on_as_a_longer_one(how, tmp_path):
    unbroken, path = fit(None), tmp_path / "end.ckpt"
    expected = outcome(unbroken)
    if how.startswith("on_"):
        saving = L.pytorch.callbacks.OnExceptionCheckpoint(tmp_path, "end")
        with pytest.raises(InterruptedError):
            fit(tmp_path / "other", extra=[Acting(how, 4, interrupt), saving])
    else:
        stop = Acting("on_train_batch_end", 6, lambda trainer: setattr(trainer, "should_stop", True))
        options = {
            "max_steps": {"max_steps": 6},
            "max_epochs": {"max_epochs": 1},
            "should_stop": {"extra": [stop]},
        }
        fit(None, **options[how]).save_checkpoint(path)
    assert_resumes(path, expected, unbroken.lightning_module.seen)


def test_a_data_module(tmp_path):
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return shuffled()

    def run(start, *callbacks):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(int(bool(start)))
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = L.Trainer(max_epochs=2, callbacks=[*callbacks], plugins=LightningCheckpointIO(), **quiet)
        trainer.fit(Net(None, "loss"), datamodule=Data(), ckpt_path=start)
        return outcome(trainer)

    expected = run(
        None, Acting("on_train_batch_end", 3, lambda trainer: trainer.save_checkpoint(tmp_path / "c"))
    )
    assert_same(run(tmp_path / "c"), expected)


def test_only_fit_sets_the_generators(tmp_path):
    trainer, ends = fit(tmp_path), []
    for path in (None, tmp_path / "step=02.ckpt"):
        torch.manual_seed(5)
        trainer.validate(trainer.lightning_module, ckpt_path=path, verbose=False)
        LightningCheckpointIO().load_checkpoint(tmp_path / "step=02.ckpt")
        ends.append(torch.get_rng_state())
    assert_same(*ends)


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ({"plugin": False}, {}, "has no random generators"),
        ({}, {"data": lambda: DataLoader(ROWS, 1)}, "sizes have changed"),
        ({}, {"data": lambda: DataLoader(-ROWS, 2, shuffle=True)}, "some samples will come twice"),
    ],
)
def test_what_cannot_be_exact_goes_on_with_a_warning(before, after, reason, tmp_path):
    fit(tmp_path, **before)
    with pytest.warns(UserWarning, match=f"{INEXACT}.*{reason}"):
        assert fit(None, start=tmp_path / "step=02.ckpt", **after).current_epoch == 2


def test_a_hook_that_needs_the_batches_of_its_epoch_does_not_stop_the_resume(tmp_path):
    class Collecting(Net):
        def on_train_epoch_end(self):
            self.seen[-1]

    fit(tmp_path, net=Collecting)
    with pytest.warns(UserWarning, match="on_train_epoch_end is left out once"):
        assert fit(None, start=tmp_path / "step=04.ckpt", net=Collecting).global_step == 8


@pytest.mark.filterwarnings(f"ignore:.*{INEXACT}")
@pytest.mark.parametrize("step", [2, 4])
def test_a_run_from_a_file_of_lightning_is_exact_from_its_next_epoch_on(step, tmp_path):
    fit(tmp_path / "stock", plugin=False)
    later = fit(tmp_path, start=tmp_path / f"stock/step=0{step}.ckpt", max_epochs=3)
    assert_resumes(tmp_path / "step=10.ckpt", outcome(later), later.lightning_module.seen, max_epochs=3)
    if step == 2:
        with pytest.warns(UserWarning, match="begun its data anew"):
            fit(None, start=tmp_path / "step=03.ckpt")


def test_without_exact_it_resumes_as_lightning_does(tmp_path):
    fit(tmp_path / "ours")
    fit(tmp_path / "stock", plugin=False)
    ours = outcome(fit(None, start=tmp_path / "ours/step=02.ckpt", plugin={"exact": False}))
    assert_same(ours, outcome(fit(None, start=tmp_path / "stock/step=02.ckpt", plugin=False)))


@pytest.mark.processes
def test_two_ranks_get_their_own_generators_and_gradients(tmp_path):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    job |= {"WORLD_SIZE": "2", "NODE_RANK": "0", "OMP_NUM_THREADS": "1"}
    variables = [job | {"LOCAL_RANK": rank} for rank in "01"]
    ranks = Preloaded("lightning", "torch._dynamo").run_together(["-m", __name__, tmp_path], variables)
    assert [rank.returncode for rank in ranks] == [0, 0], "".join(rank.stderr for rank in ranks)
    with pytest.warns(UserWarning, match="saved by 2 ranks, and now has 1"):
        fit(None, start=tmp_path / "steps/first/step=02.ckpt")


if __name__ == "__main__":
    ddp = {"strategy": "ddp", "devices": 2, "data": lambda: DataLoader(Noisy(), 1, shuffle=True)}
    assert_all_resume(Path(sys.argv[1], "steps"), every=3, **ddp)
    assert_all_resume(Path(sys.argv[1], "gradients"), every=2, **ddp, **CASES["within an accumulation"])


@pytest.mark.filterwarnings(f"error:.*{INEXACT}")
def test_a_stored_checkpoint_of_format_1_resumes_exactly():
    data = ROOT / "tests/data/version-1"
    run = runpy.run_path(str(data / "write_lightning_progress.py"))["fit"]
    torch.testing.assert_close(run(start=data / "lightning-progress"), run())
