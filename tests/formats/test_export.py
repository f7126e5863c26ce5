"""What every writer of another program's format promises."""

import dataclasses
import enum
import errno
import os
import sys
import tracemalloc

import numpy as np
import pytest
from helpers import assert_same, auto, flip_bit, run_python

import tensorkeep as tk

FORMATS = ["safetensors", "npz", "torch", "huggingface", "tensorflow"]
SHARDED = ["huggingface", "tensorflow"]


def state_of(step):
    return {name: np.full(100, step) for name in "abc"}


def step_in(path):
    loaded = tk.load(path)
    assert_same(dict(sorted(loaded.items())), state_of(loaded["a"][0]))
    return loaded["a"][0]


def files_in(folder):
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("a.safetensors", "safetensors"),
        ("a.PT", "torch"),
        ("a.pth", "torch"),
        ("a.npz", "npz"),
        ("a.ckpt", "tensorkeep"),
    ],
)
def test_the_suffix_chooses(tmp_path, name, format):
    tk.save(tmp_path / "new" / name, state_of(1))
    assert tk.open(tmp_path / "new" / name).format == format
    assert os.listdir(tmp_path / "new") == [name]


@pytest.mark.filterwarnings("ignore:from_pretrained")
@pytest.mark.parametrize("format", FORMATS)
def test_objects_ties_and_numbers_come_back(path, format):
    def make(value, tied):
        w = np.full((2, 3), value, ">f4").T
        net = auto(w=w, layers=[np.tanh, {"b": np.full(2, value)}], same=w if tied else w.copy())
        return {"net": net, "step": value, "rate": value / 2, "done": bool(value)}

    tk.save(path, make(7, True), format=format)
    for tied in (True, False):
        state = make(0, tied)
        tk.restore(path, state)
        assert (state["step"], state["rate"], state["done"]) == (7, 3.5, True)
        assert state["net"].w[0, 0] == state["net"].same[0, 0] == state["net"].layers[1]["b"][0] == 7


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("value", [np.zeros(1, [("a", "O")]), print])
def test_what_no_format_holds_raises_before_a_file_is_made(tmp_path, format, value):
    with pytest.raises(tk.UnsupportedError, match="'odd/one'"):
        tk.save(tmp_path / "new" / "x", {"w": np.ones(1), "odd": {"one": value}}, format=format)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("format", ["safetensors", "huggingface", "npz", "tensorflow"])
@pytest.mark.parametrize("value", [None, {1, 2}, [1, 2], 2**70])
def test_a_plain_value_is_never_dropped(path, format, value):
    with pytest.raises(tk.UnsupportedError, match="'odd'"):
        tk.save(path, {"w": np.ones(1), "odd": value}, format=format)
    assert not os.listdir(path.parent)


def test_metadata_is_kept_or_refused_or_warned_of(tmp_path):
    tk.save(tmp_path / "a.safetensors", state_of(1), metadata={"note": "é"})
    with tk.open(tmp_path / "a.safetensors") as source:
        assert source.metadata == {"format": "pt", "note": "é"}
        with pytest.warns(UserWarning, match="metadata 'note'"):
            tk.save(tmp_path / "a.npz", source)
    with pytest.raises(tk.UnsupportedError, match="metadata 'step'"):
        tk.save(tmp_path / "b.safetensors", state_of(1), metadata={"step": 1})


def test_options_are_for_their_formats(path):
    with pytest.raises(ValueError, match="state_file is for format='tensorflow'"):
        tk.save(path, {}, state_file=True)
    with pytest.raises(ValueError, match="above 0"):
        tk.save(path, {}, format="huggingface", max_shard_bytes="plenty")


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_does_not_hide_behind_one_of_ours(path, format):
    tk.save(path, state_of(1))
    with pytest.raises(tk.UnsupportedError, match="is a tensorkeep checkpoint"):
        tk.save(path, state_of(2), format=format)


@pytest.mark.parametrize("format", FORMATS)
def test_a_file_can_be_converted_in_place(path, format):
    tk.save(path, state_of(1), format=format)
    with tk.open(path) as source:
        tk.save(path, source, format=format)
    assert step_in(path) == 1


@pytest.mark.parametrize("format", SHARDED)
@pytest.mark.parametrize("has_links", [True, False])
def test_overwrites_leave_only_their_own_files_and_the_users(tmp_path, monkeypatch, format, has_links):
    def refuse(*arguments):
        raise OSError(errno.EPERM, "no links here")

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    home = tmp_path / "used" / ("x" if format == "huggingface" else "")
    home.mkdir(parents=True)
    theirs = ["config.json", "adapter_model.safetensors", "x2.data-00000-of-00001", "x.meta"]
    for name in theirs:
        (home / name).write_text("mine")
    for step, size in enumerate([800, 800, 800, 1600, 9999, 9999, 800]):
        for folder in ("used", f"fresh{step}"):
            tk.save(tmp_path / folder / "x", state_of(step), format=format, max_shard_bytes=size)
        assert step_in(tmp_path / "used" / "x") == step
        ours = [name for name in files_in(tmp_path / "used") if os.path.basename(name) not in theirs]
        fresh = files_in(tmp_path / f"fresh{step}")
        assert ours == fresh if has_links else len(ours) <= len(fresh) + 1
        assert all((home / name).read_text() == "mine" for name in theirs)


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_is_streamed(path, format):
    state = {"w": np.broadcast_to(np.float32(1), (3, 1 << 20))}
    tk.save(path, state_of(1), format=format)
    tracemalloc.start()
    tk.save(path, state, format=format)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < state["w"].nbytes * 0.8


@pytest.mark.processes
@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
@pytest.mark.parametrize("format", SHARDED)
def test_more_shards_than_a_process_may_have_open(path, format):
    tk.save(path, {f"w.{n}": np.full(1, n) for n in range(300)}, format=format, max_shard_bytes=1)
    code = """
        import resource, sys, tensorkeep as tk
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        print(sum(tk.load(sys.argv[1]).values()))
    """
    assert run_python(code, path).stdout == "[44850]\n"


class Mode(enum.Enum):
    FLAT = 1
    COSINE = 2


@dataclasses.dataclass
class Settings:
    rate: float


class Averager:
    def __init__(self, n, tensor):
        self.state = {
            "shadow": [tensor(n)],
            "by id": {3: tensor(n)},
            "n": n,
            "settings": Settings(n / 2),
            "none": {},
        }

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = self.state | state


@pytest.mark.filterwarnings("ignore:from_pretrained")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("strict", [True, False])
def test_an_object_gets_its_state_back_in_its_own_form(path, format, strict):
    torch = pytest.importorskip("torch")

    def make(n):
        scalers = {str(on): torch.amp.GradScaler("cpu", 2.0**n, enabled=on) for on in (True, False)}
        return {"ema": Averager(n, lambda n: torch.full((2,), n)), "log": [np.ones(1)] * bool(n), **scalers}

    saved, state = make(3), make(0)
    tk.save(path, saved, format=format)
    tk.restore(path, state, strict=strict).assert_consumed()
    assert_same(state["ema"].state, saved["ema"].state)
    assert_same(state["True"].state_dict(), saved["True"].state_dict())
    assert [each.tolist() for each in state["log"]] == [[1]]


def test_a_pickled_enum_becomes_a_member_and_an_unknown_object_is_refused(path):
    torch = pytest.importorskip("torch")
    live = Averager(0, float)
    for save in (torch.save, lambda state, path: tk.save(path, state, format="torch")):
        live.state = {"mode": Mode.FLAT}
        save({"mode": Mode.COSINE}, path)
        tk.restore(path, live)
        assert live.state == tk.load(path, {"mode": Mode.FLAT}) == {"mode": Mode.COSINE}
    torch.save({"mode": Mode.FLAT, "owner": Settings(1.0)}, path)
    with pytest.raises(tk.MismatchError, match=r"'owner': a pickled .*Settings"):
        tk.restore(path, live)
    tk.restore(path, live, skip="owner")
    assert live.state == {"mode": Mode.FLAT}


def test_verify_checks_each_step_of_another_programs_run(tmp_path):
    for step in (1, 2):
        tk.save(tmp_path / f"ckpt-{step}", state_of(step), format="tensorflow")
    flip_bit(next(tmp_path.glob("ckpt-1.data*")), 0)
    with pytest.raises(tk.CorruptError, match=r"ckpt-1\.data"):
        tk.verify(tmp_path)
