"""Lightning's own Trainer, saving and resuming through the plugin."""

import argparse
import contextlib
import dataclasses
import enum
import os
import signal
import socket
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, data_files, flip_bit
from preloaded import Preloaded

import tensorkeep as tk

torch = pytest.importorskip("torch")
L = pytest.importorskip("lightning")

from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint  # noqa: E402

from tensorkeep.integrations import LightningCheckpointIO, lightning  # noqa: E402
from tensorkeep.saving import destinations  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

load_module = LightningCheckpointIO.load_module


class Net(L.LightningModule):
    """Fused Adam on channels-last weights goes wrong unless the moments keep their strides."""

    def __init__(self, width=3, option=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        layers = [torch.nn.Conv2d(2, width, 2), torch.nn.BatchNorm2d(width), torch.nn.Dropout(0.5)]
        self.body = torch.nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def training_step(self, batch):
        torch.manual_seed(self.global_step)  # Lightning's own files have no generator
        self.log("score", [5.0, 1.0, 4.0, 2.0][self.current_epoch])
        return (self.body(batch) - 1).square().mean()

    def train_dataloader(self):
        images = torch.randn(8, 2, 3, 3, generator=torch.Generator().manual_seed(0))
        return torch.utils.data.DataLoader(images, batch_size=2)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1, fused=True)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]


def train(folder, epochs, *, start=None, seed=0, plugin=True, option=None, saving=None, extra=(), **options):
    background = options.pop("background", False)
    torch.manual_seed(seed)
    saving = ModelCheckpoint(folder, "{epoch}", **{"save_last": True} | (saving or {}))
    trainer = L.Trainer(
        **{"accelerator": "cpu", "logger": False, "enable_progress_bar": False, **options},
        max_epochs=epochs,
        enable_model_summary=False,
        callbacks=[saving, EarlyStopping("score", patience=9), *extra],
        plugins=[LightningCheckpointIO(background=background)] if plugin else [],
    )
    trainer.fit(Net(option=option), ckpt_path=start)
    return trainer


def outcome(trainer):
    return [
        trainer.lightning_module.state_dict(),
        {
            number: dict(sorted(each.items()))
            for number, each in trainer.optimizers[0].state_dict()["state"].items()
        },
        trainer.lr_scheduler_configs[0].scheduler.state_dict(),
        trainer.early_stopping_callback.state_dict(),
        trainer.global_step,
    ]


def names(folder):
    return sorted(each.name for each in folder.iterdir())


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return outcome(train(tmp_path_factory.mktemp("unbroken"), 4, plugin=False))


@pytest.mark.parametrize(
    ("before", "after"),
    [({}, True), ({"saving": {"save_last": "link"}}, "link"), ({"plugin": False}, True)],
    ids=["folder", "link", "lightning's file"],
)
def test_a_resumed_run_ends_bit_identical(before, after, unbroken, tmp_path):
    train(tmp_path, 2, **before)
    assert_same(outcome(train(tmp_path, 4, start="last", seed=1, saving={"save_last": after})), unbroken)
    assert_same(load_module(Net, tmp_path / "last.ckpt").state_dict(), unbroken[0])
    assert names(tmp_path) == ["epoch=3.ckpt", "last.ckpt"]
    tk.verify(tmp_path / "last.ckpt")


def test_the_plugin_gives_back_what_lightning_would(tmp_path):
    trainer = train(tmp_path, 1, option={"sizes": (1, 2), "mean": np.ones(2), "dtype": torch.half})
    checkpoint = trainer._checkpoint_connector.dump_checkpoint()
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    loaded = LightningCheckpointIO().load_checkpoint(tmp_path / "last.ckpt", "cpu")
    assert loaded["state_dict"]._metadata == checkpoint["state_dict"]._metadata
    assert_same(loaded, checkpoint)


def test_top_k_removes_the_others(tmp_path):
    trainer = train(tmp_path, 4, saving={"monitor": "score", "save_top_k": 2})
    assert names(tmp_path) == ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]
    assert tk.load(trainer.checkpoint_callback.best_model_path)["epoch"] == 1


@pytest.mark.parametrize("last", [True, "link"])
@pytest.mark.parametrize("top", [{}, {"monitor": "score", "save_top_k": 2}], ids=["latest", "best"])
def test_saves_in_the_background_leave_the_same_checkpoints(top, last, tmp_path):
    folders = [tmp_path / "now", tmp_path / "later"]
    for folder in folders:
        train(folder, 4, saving={"save_last": last, **top}, background=folder.name == "later")
    assert names(folders[0]) == names(folders[1])
    for name in names(folders[0]):
        now, later = (tk.load(folder / name) for folder in folders)
        assert_same(*([each["state_dict"], each["optimizer_states"], each["epoch"]] for each in (now, later)))


@pytest.mark.parametrize("last", [False, "link"])
@pytest.mark.parametrize("fails", [False, True])
def test_the_old_checkpoint_stays_until_the_new_one_is_durable(fails, last, tmp_path, monkeypatch):
    write, may_write, meanwhile = destinations.write_checkpoint, threading.Event(), []

    def held_back(folder, *arguments):
        if "epoch=1" in str(folder):
            assert may_write.wait(10)
            if fails:
                raise OSError("The disk is full.")
        write(folder, *arguments)

    class Looking(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 12:
                meanwhile.extend(each.parent.name for each in tmp_path.glob("epoch*/manifest.json"))
                may_write.set()
                trainer.checkpoint_callback.save_top_k = 0
                trainer.checkpoint_callback.save_last = False

    monkeypatch.setattr(destinations, "write_checkpoint", held_back)
    with pytest.raises(OSError, match="disk is full") if fails else contextlib.nullcontext():
        train(tmp_path, 3, saving={"save_last": last}, extra=[Looking()], background=True)
    assert meanwhile == ["epoch=0.ckpt"]
    assert names(tmp_path) == [f"epoch={0 if fails else 1}.ckpt", *(["last.ckpt"] if last else [])]
    assert {tk.load(tmp_path / name)["epoch"] for name in names(tmp_path)} == {0 if fails else 1}


def test_the_link_is_moved_before_its_target_is_removed(tmp_path, monkeypatch):
    delete, targets = lightning.lightning_writes.delete_checkpoint, []

    def noting(folder):
        targets.append(os.readlink(tmp_path / "last.ckpt"))
        delete(folder)

    monkeypatch.setattr(lightning.lightning_writes, "delete_checkpoint", noting)
    train(tmp_path, 3, saving={"save_last": "link"})
    assert targets == ["epoch=1.ckpt", "epoch=2.ckpt"]


def test_a_link_is_replaced_or_removed_and_its_target_kept(path, tmp_path):
    plugin, link = LightningCheckpointIO(), tmp_path / "last.ckpt"
    plugin.save_checkpoint({"epoch": 1}, path)
    link.symlink_to(path)
    plugin.remove_checkpoint(link)
    link.symlink_to(path)
    plugin.save_checkpoint({"epoch": 2}, link)
    assert [plugin.load_checkpoint(each) for each in (path, link)] == [{"epoch": 1}, {"epoch": 2}]


def test_a_first_save_that_is_cut_off_leaves_nothing_to_resume_from(tmp_path, monkeypatch):
    def cut_off(path, **_):
        Path(path).mkdir()
        raise OSError("cut off")

    with monkeypatch.context() as patch:
        patch.setattr(lightning.api, "save", cut_off)
        with pytest.raises(OSError, match="cut off"):
            train(tmp_path, 1, saving={"save_top_k": 0})
    assert train(tmp_path, 1, start="last", saving={"save_top_k": 0}).global_step == 4
    assert names(tmp_path) == ["last.ckpt"]


def test_damage_and_absence_are_errors(tmp_path):
    train(tmp_path, 1)
    flip_bit(data_files(tmp_path / "last.ckpt")[0])
    with pytest.raises(tk.CorruptError):
        train(tmp_path, 2, start="last")
    with pytest.raises(FileNotFoundError):
        load_module(Net, tmp_path / "none.ckpt")


def test_a_bucket(s3, tmp_path):
    trainer, url = train(tmp_path, 1), f"{s3.url}/a.ckpt"
    trainer.save_checkpoint(url)
    assert_same(load_module(Net, url).state_dict(), trainer.lightning_module.state_dict())
    trainer.strategy.remove_checkpoint(url)
    with pytest.raises(tk.NotFoundError):
        tk.open(url)


@pytest.mark.parametrize("option", [argparse.Namespace(rate=0.5), Path("data"), [1, {"a": None}]], ids=repr)
def test_hyperparameters_come_back(option, tmp_path):
    train(tmp_path, 1, option=option)
    assert_same(dict(load_module(Net, tmp_path / "last.ckpt").hparams), {"width": 3, "option": option})
    assert load_module(Net, tmp_path / "last.ckpt", option=7, map_location="cpu").hparams.option == 7


def test_a_config_of_omegaconf_comes_back(tmp_path):
    config = pytest.importorskip("omegaconf").OmegaConf.create({"rate": 0.5, "part": {"rate": "${rate}"}})
    train(tmp_path, 1, option=config.part)
    assert load_module(Net, tmp_path / "last.ckpt").hparams.option.rate == 0.5


@dataclasses.dataclass
class Config:
    rate: float = 0.5


class Mode(enum.Enum):
    FAST = 1


class Parts(enum.Flag):
    HEAD = 1
    BODY = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Outer:
    inner: Config
    modes: tuple = (Mode.FAST, 2)
    by_mode: dict = dataclasses.field(default_factory=lambda: {Mode.FAST: [Config(2)], "all": {Mode.FAST}})


@dataclasses.dataclass
class Doubling:
    width: int

    def __post_init__(self):
        self.width *= 2
        self.derived = Path(str(self.width))


@pytest.mark.parametrize(
    "option",
    [
        Outer(Config(0.1)),
        Doubling(2),
        Parts.HEAD | Parts.BODY,
        argparse.Namespace(mode=Mode.FAST),
    ],
    ids=lambda option: type(option).__name__,
)
def test_dataclasses_and_enums_come_back(option, tmp_path):
    train(tmp_path, 1, option=option)
    loaded = load_module(Net, tmp_path / "last.ckpt").hparams.option
    assert (loaded, getattr(loaded, "__dict__", None)) == (option, getattr(option, "__dict__", None))


def test_a_class_that_is_changed_or_not_imported_is_asked_for(tmp_path, monkeypatch):
    def define(*fields):
        made = dataclasses.make_dataclass("Changing", fields)
        made.__module__ = "this"  # The standard library has that module, and nothing imports it.
        monkeypatch.setitem(sys.modules, "this", types.SimpleNamespace(Changing=made))
        return made

    before, path = define("size"), tmp_path / "last.ckpt"
    train(tmp_path, 1, option=before(3))
    before.__qualname__ = "Gone"
    del sys.modules["this"]
    with pytest.raises(tk.MismatchError, match=r"'option'.*no dataclass this:Changing. Import it first"):
        load_module(Net, path)
    assert "this" not in sys.modules
    assert load_module(Net, path, option=1).hparams.option == 1
    assert train(tmp_path / "more", 2, start=path).global_step == 8
    define("width")
    with pytest.raises(tk.MismatchError, match="no longer has the fields 'size'"):
        load_module(Net, path)
    longer = define("size", ("depth", int, 7))
    assert load_module(Net, path).hparams.option == longer(3, 7)


@pytest.mark.parametrize("option", [Config(torch.tanh), torch.nn.ReLU(), torch.tanh], ids=type)
def test_a_hyperparameter_that_needs_pickle_is_never_replaced_by_its_default(option, tmp_path):
    with pytest.warns(UserWarning, match="The hyperparameter 'option', a .* is not stored"):
        train(tmp_path, 1, option=option)
    with pytest.raises(tk.MismatchError, match=r"lacks the hyperparameters 'option'.*keyword arguments"):
        load_module(Net, tmp_path / "last.ckpt")
    assert load_module(Net, tmp_path / "last.ckpt", option=option).hparams.width == 3


def test_the_weights_alone_and_a_data_module(tmp_path):
    class Data(L.LightningDataModule):
        def __init__(self, size=1):
            super().__init__()
            self.save_hyperparameters()

    trainer, net, path = train(tmp_path, 1), Net(), tmp_path / "last.ckpt"
    trainer.datamodule = Data(5)
    trainer.save_checkpoint(path)
    assert load_module(Data, path).hparams.size == 5
    with tk.open(path) as source:
        tk.restore(source.select("state_dict"), net)
    assert_same(net.state_dict(), trainer.lightning_module.state_dict())


def test_fabric_saves_and_loads(path):
    fabric, (first, second) = L.Fabric(accelerator="cpu", plugins=[LightningCheckpointIO()]), (Net(), Net())
    fabric.save(path, {"model": first, "step": 3})
    assert fabric.load(path, {"model": second}) == {"step": 3}
    assert_same(second.state_dict(), first.state_dict())
    tk.verify(path)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


@pytest.mark.processes
def test_two_processes_are_killed_and_end_bit_identical(tmp_path):
    def run(phase):
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
        job |= {"WORLD_SIZE": "2", "NODE_RANK": "0", "OMP_NUM_THREADS": "1"}
        variables = [job | {"LOCAL_RANK": rank} for rank in "01"]
        ranks = Preloaded("lightning", "torch._dynamo").run_together(
            ["-m", __name__, tmp_path, phase], variables
        )
        print(*(rank.stderr for rank in ranks))
        return [rank.returncode for rank in ranks]

    assert run("first") == [-signal.SIGKILL] * 2
    assert tk.load(tmp_path / "broken" / "last.ckpt")["epoch"] == 1
    assert run("second") == [0, 0]
    ends = [tk.load(tmp_path / name / "last.ckpt") for name in ("broken", "unbroken")]
    assert_same(*([end[part] for part in ("state_dict", "optimizer_states", "global_step")] for end in ends))
    assert names(tmp_path / "broken") == ["epoch=3.ckpt", "last.ckpt"]


class Killer(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.current_epoch == 2:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    folder, job = Path(sys.argv[1]), {"strategy": "ddp", "devices": 2}
    if sys.argv[2] == "first":
        train(folder / "unbroken", 4, **job)
        train(folder / "broken", 4, extra=[Killer()], **job)
    else:
        train(folder / "broken", 4, start="last", seed=1, **job)
