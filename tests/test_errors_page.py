"""Each error and warning that docs/errors.md lists is provoked, and has the words and class shown there."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT

import tensorkeep as tk

ENTRIES = re.findall(r"^### `(.+)`\n\n`(\w+)`", (ROOT / "docs" / "errors.md").read_text("utf-8"), re.M)
CASES = {}


def provokes(words):
    return lambda case: CASES.setdefault(words, case)


def state(value=0.0, size=4):
    return {"w": np.full(size, value)}


def train(steps, make=state, **options):
    with tk.CheckpointManager("run", **options) as manager:
        for step in steps:
            manager.save(step, make(float(step)), metrics={"loss": 1.0})


def resume(live):
    with tk.CheckpointManager("run") as manager:
        manager.resume(live)


def cut_short(checkpoint):
    (file,) = Path(checkpoint).glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1])


@provokes("There is no checkpoint at ...")
def _():
    tk.restore("nowhere", state())


@provokes("... is no checkpoint: it has no manifest.json")
def _():
    train([1])
    tk.load(".")


@provokes("... has no manifest.json, so its save or its copy never finished")
def _():
    tk.save("ckpt", state())
    Path("ckpt/manifest.json").unlink()
    tk.load("ckpt")


@provokes("The run ... has no checkpoint of step ...")
def _():
    train([1, 2], keep_last=1)
    tk.open("run", step=1)


@provokes("The run ... has no best step")
def _():
    train([1])
    tk.open("run", step="best")


@provokes("The checkpoint ... is damaged")
def _():
    tk.save("ckpt", state())
    cut_short("ckpt")
    tk.restore("ckpt", state())


@provokes("... is a Git LFS pointer")
def _():
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1000\n"
    Path("model.safetensors").write_text(pointer)
    tk.load("model.safetensors")


@provokes("The checkpoint ... does not fit the state")
def _():
    tk.save("ckpt", state())
    tk.restore("ckpt", state(size=5))


@provokes("The program has other settings than the run of ...")
def _():
    torch = pytest.importorskip("torch")

    def build(rate):
        model = torch.nn.Linear(2, 2)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=rate)}

    with tk.CheckpointManager("run") as manager:
        manager.resume(live := build(0.1))
        manager.save(1, live)
    resume(build(0.5))


@provokes("Cannot warm start from ...")
def _():
    tk.save("ckpt", {"model": state()})
    tk.warm_start("ckpt", state())


@provokes("skip=... matches no key")
def _():
    tk.save("ckpt", state())
    tk.restore("ckpt", state(), skip="head")


@provokes("Cannot store ...: it is or holds a ..., and nothing is pickled")
def _():
    tk.save("ckpt", {"activation": lambda x: x})


@provokes("Cannot store ...: it is on the meta device")
def _():
    torch = pytest.importorskip("torch")
    tk.save("ckpt", {"model": torch.nn.Linear(2, 2, device="meta")})


@provokes("Cannot save to ...: it holds ..., which no checkpoint has")
def _():
    Path("notes.txt").write_text("mine")
    tk.save(".", state())


@provokes("Cannot save ... as ..., which cannot hold ...")
def _():
    tk.save("model.safetensors", {**state(), "name": "gpt"})


@provokes("distributed=True, and ..., but no job has been set up")
def _():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORLD_SIZE", "2")
        tk.save("ckpt", state(), distributed=True)


@provokes("... is sharded across processes, and this one has only a part of it")
def _():
    tk.save("ckpt", {"w": tk.Shard(np.ones(2), (0,), (4,))})


@provokes("Step ... has the very same arrays as step ...")
def _():
    forgotten = {"w": pytest.importorskip("jax.numpy").ones(3)}
    train([1, 2, 3], lambda step: forgotten)


@provokes("Cannot save step ...: the run ... is at step ...")
def _():
    train([10])
    train([1])


@provokes("Cannot save step ...: another job has saved step ...")
def _():
    with tk.CheckpointManager("run", background=False) as first:
        first.save(1, state())
        with tk.CheckpointManager("run") as second:
            second.resume(state())
            second.save(5, state())
        first.save(2, state())


@provokes("... holds ..., which no CheckpointManager has saved")
def _():
    tk.save("run/epoch_3.pt", state())
    resume(state())


@provokes("No checkpoint of the run ... is whole")
def _():
    train([1])
    cut_short("run/step-00000001")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Passing over step 1")
        resume(state())


@provokes("Epoch ... cannot go on without repeating some samples and missing others")
def _():
    data = tk.ResumableLoader([np.arange(4) + 4 * number for number in range(3)])
    next(iter(data))
    tk.save("ckpt", {"data": data})
    data = tk.ResumableLoader(data.loader[::-1])
    tk.restore("ckpt", {"data": data})
    list(data)


@provokes("Passing over step ...")
def _():
    train([1, 2])
    cut_short("run/step-00000002")
    resume(state())


@provokes("... turned NaN or infinite after step ...")
def _():
    train([1, 2, 3], lambda step: state(step if step < 2 else np.nan), keep_last=1)


@provokes("keep_best goes by the metric ...")
def _():
    train([1, 2, 3], keep_last=1, keep_best=tk.Best("Loss"))


def test_the_page_lists_these_and_no_other():
    assert [words for words, _ in ENTRIES] == list(CASES)
    assert len(re.findall("^### ", (ROOT / "docs" / "errors.md").read_text("utf-8"), re.M)) == len(CASES)


@pytest.mark.parametrize(("words", "kind"), ENTRIES, ids=[words for words, _ in ENTRIES])
def test_an_entry_has_the_real_words(words, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pattern = "^" + ".+".join(map(re.escape, words.split("...")))
    if kind == "UserWarning":
        with pytest.warns(UserWarning, match=pattern):
            CASES[words]()
    else:
        with pytest.raises(tk.CheckpointError, match=pattern) as caught:
            CASES[words]()
        assert caught.type.__name__ == kind
