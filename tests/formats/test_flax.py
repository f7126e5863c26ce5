import importlib.util
import os
import pickle
import random
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats.common.files import File

pytestmark = pytest.mark.filterwarnings("ignore:.*were not checked")

DTYPES = [
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "float32", "float64", "longdouble", "complex64", "complex128", "datetime64[s]", "S3", "U2"),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4, ml_dtypes.uint2),
]


def trees():
    rng = np.random.default_rng(0)
    shapes = [(), (0,), (2, 0, 3), (1,), (3, 5), (300,), (1,) * 17]
    return {
        "dtypes": {
            np.dtype(dtype).name: [rng.integers(0, 4, shape, np.uint8).astype(dtype) for shape in shapes]
            for dtype in DTYPES
        },
        "values": {
            "integers": [0, 127, 128, 2**16, 2**32, 2**64 - 1, -1, -32, -33, -129, -(2**15) - 1, -(2**63)],
            "others": [None, True, False, 0.1, float("inf"), 1 - 2j, b"\xff" * 300, "é" * 40_000],
            "scalars": {"half": np.float16(1.5), "brain": ml_dtypes.bfloat16(3), "flag": np.True_},
            "names": {7: "seven", -1: "minus"},
            "wide": {f"{number:02}": number for number in range(20)},
            "nothing": None,
            "no_items": {},
            "no_elements": [],
            "mixed": [1, {"x": np.arange(3)}, [2, 3]],
        },
        "bare": rng.normal(size=(2, 3)),
        "no_arrays": {"a": 1},
        "empty": {},
        "small": {"params": {"bias": np.ones(2, np.float32), "kernel": np.eye(2)}, "step": np.int32(3)},
        "large": {"table": rng.normal(size=(700, 500)), "tail": np.arange(3)},
    }


def write_with_flax(folder):
    import jax.numpy as jnp
    from flax import serialization

    files = {name: serialization.msgpack_serialize(tree) for name, tree in trees().items()}
    files["tuples"] = serialization.to_bytes({"layers": tuple(jnp.full(2, float(n)) for n in range(12))})
    for step in (2, 9, 10):
        files[f"step-{step}.bytes"] = serialization.to_bytes({"step": step, "w": np.full(2, step)})
    serialization.MAX_CHUNK_SIZE = 200_001
    files["chunked"] = serialization.to_bytes(trees()["large"])
    files["chunked_root"] = serialization.to_bytes(trees()["large"]["table"])
    for name, data in files.items():
        with open(os.path.join(folder, name), "wb") as file:
            file.write(data)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    if not importlib.util.find_spec("flax"):
        pytest.skip("Flax is not installed")
    folder = tmp_path_factory.mktemp("flax")
    subprocess.run(
        [sys.executable, "-m", __name__, folder], check=True, env=os.environ | {"JAX_PLATFORMS": "cpu"}
    )
    return folder


def assert_same(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, dict):
        assert got.keys() == wanted.keys()
        for name in wanted:
            assert_same(got[name], wanted[name])
    elif isinstance(wanted, list):
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair)
    elif isinstance(wanted, np.ndarray):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert np.array_equal(got, wanted)
    else:
        assert got == wanted


@pytest.mark.processes
@pytest.mark.parametrize("name", trees())
def test_what_flax_wrote_loads_and_converts(written, name, path):
    with tk.open(written / name) as source:
        assert source.format == "flax"
        assert_same(tk.load(source), trees()[name])
        tk.save(path, source)
    assert_same(tk.load(path), trees()[name])


@pytest.mark.processes
def test_a_chunked_array_is_one_tensor(written, path):
    table = trees()["large"]["table"]
    with tk.open(written / "chunked") as source:
        assert list(source) == ["table", "tail"]
        assert_same(source["table"][45:650:7, 3:], table[45:650:7, 3:])
        tk.save(path, source)
    assert_same(tk.load(path), trees()["large"])
    assert_same(tk.load(written / "chunked_root"), table)


@pytest.mark.processes
@pytest.mark.parametrize("name", ["large", "chunked"])
def test_opening_and_slicing_read_little(written, name, monkeypatch):
    sizes, read_into = [], File.read_into
    monkeypatch.setattr(File, "read_into", lambda *call: sizes.append(len(call[2])) or read_into(*call))
    with tk.open(written / name) as source:
        assert sum(sizes) < 20_000
        assert_same(source["table"][0], trees()["large"]["table"][0])
        assert sum(sizes) < source["table"].nbytes / 2


@pytest.mark.processes
@pytest.mark.parametrize("kind", [list, tuple])
def test_a_tuple_restores_into_a_sequence(written, kind):
    state = {"layers": kind(np.zeros(2, np.float32) for _ in range(12))}
    tk.restore(written / "tuples", state).assert_consumed()
    assert [layer[0] for layer in state["layers"]] == list(range(12))


def make_run(written, folder, prefix):
    folder.mkdir(exist_ok=True)
    for step in (2, 9, 10):
        shutil.copy(written / f"step-{step}.bytes", folder / f"{prefix}{step}")
    shutil.copy(written / "small", folder / f"{prefix}tmp")


@pytest.mark.processes
@pytest.mark.parametrize("prefix", ["checkpoint_", "ckpt-", "gpt2_", "run"])
def test_a_folder_opens_at_its_latest_step_or_the_one_asked_for(written, path, prefix):
    make_run(written, path, prefix)
    assert tk.load(path)["step"] == 10
    with tk.open(path, step=9) as source:
        assert source["step"].read() == 9
    for step, message in [(3, "has the steps 2, 9, 10"), ("best", "Trainer have metrics")]:
        with pytest.raises(tk.NotFoundError, match=message):
            tk.open(path, step=step)
    with pytest.raises(tk.NotFoundError, match="not a run"):
        tk.open(path / f"{prefix}9", step=9)


@pytest.mark.processes
def test_an_earlier_step_never_stands_in_for_a_bad_latest(written, path):
    make_run(written, path, "checkpoint_")
    (path / "checkpoint_11").touch()
    with pytest.raises(tk.CorruptError, match="checkpoint_11"):
        tk.open(path)
    (path / "checkpoint_12").mkdir()
    (path / "checkpoint_12" / "_METADATA").touch()
    with pytest.raises(tk.CorruptError, match=r"orbax checkpoint .*checkpoint_12"):
        tk.open(path)


@pytest.mark.processes
def test_two_runs_in_a_folder_are_not_guessed_between(written, path):
    make_run(written, path, "actor_")
    make_run(written, path, "critic_")
    with pytest.raises(tk.UnsupportedError, match="'actor_', 'critic_'"):
        tk.open(path)


@pytest.mark.processes
def test_a_cut_or_lengthened_file_is_called_damaged(written, path):
    data = (written / "small").read_bytes()
    for size in range(5, len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(tk.CorruptError, match=r"flax checkpoint .* cut short"):
            tk.open(path)
    path.write_bytes(data + b"\0")
    with pytest.raises(tk.CorruptError, match="after its end"):
        tk.open(path)


@pytest.mark.processes
def test_a_flipped_bit_gives_one_of_our_errors_or_a_tree(written, path):
    data, refused = (written / "small").read_bytes(), 0
    for bit in range(8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        path.write_bytes(flipped)
        try:
            tk.load(path)
        except tk.CheckpointError:
            refused += 1
    assert refused > 2 * len(data)


@pytest.mark.processes
def test_verify_says_that_there_are_no_checksums(written):
    with pytest.warns(UserWarning, match="no checksums"):
        tk.verify(written / "small")


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (b"\x91" * 5000 + b"\0", tk.UnsupportedError, "nested"),
        (b"\xdd\xff\xff\xff\xff", tk.CorruptError, "cut short"),
        (b"\xc6\xff\xff\xff\xff", tk.CorruptError, "cut short"),
        (b"\x82\xa1a\x01\xa1a\x02", tk.CorruptError, "repeated"),
        (b"\xd4\x09\x00", tk.CorruptError, "extension type 9"),
        (b"\xc7\x0b\x01\x93\x91\x02\xa4int8\xc4\x01\x07", tk.CorruptError, "has 1 bytes"),
        (b"\xc7\x0b\x01\x93\x91\x01\xa4int9\xc4\x01\x07", tk.CorruptError, "int9"),
        (b"\xc7\x0c\x01\x93\x91\x01\xa5void8\xc4\x01\x07", tk.UnsupportedError, "void8"),
        (b"\xb2//GDAPlaceholder:w", tk.UnsupportedError, "stored apart"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_makes_no_sense_is_refused(path, value, error, message):
    path.write_bytes(b"\x81\xa6params" + value)
    with pytest.raises(error, match=message):
        tk.load(path)


@pytest.mark.processes
def test_other_files_are_not_claimed(written, path):
    rng = random.Random(0)
    others = [b"\x89PNG\r\n\x1a\n" + bytes(99), b"7"]
    for data in others + [bytes([first]) + rng.randbytes(2000) for first in range(0x80, 0xE0)]:
        path.write_bytes(data)
        with pytest.raises(tk.CheckpointError) as caught:
            tk.open(path)
        assert "flax checkpoint" not in str(caught.value)
    path.write_bytes(pickle.dumps({"w": (written / "small").read_bytes()}))
    assert tk.open(path).format == "pickle"


@pytest.mark.processes
def test_no_other_package_is_needed(written):
    code = "import sys; sys.modules.update(msgpack=None, flax=None, jax=None); import tensorkeep as tk;"
    code += "print(tk.load(sys.argv[1])['step'])"
    assert subprocess.check_output([sys.executable, "-c", code, written / "small"], text=True) == "3\n"


if __name__ == "__main__":
    write_with_flax(sys.argv[1])
