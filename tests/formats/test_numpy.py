import contextlib
import io
import zipfile

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, flip_bit

import tensorkeep as tk

DTYPES = [
    "?",
    "i1",
    ">u2",
    "<i8",
    ">f4",
    "f8",
    ">c16",
    "S3",
    ">U2",
    "M8[ms]",
    [("a", ">i2"), ("é", "<f4", (2,))],
]


def random_arrays(seed):
    rng = np.random.default_rng(seed)
    arrays = {}
    for number, dtype in enumerate(DTYPES):
        array = rng.integers(0, 99, rng.integers(0, 5, rng.integers(0, 4))).astype(dtype)
        arrays[f"a/{number}.é"] = np.array(array, order=rng.choice(["C", "F"]))
    return arrays


@pytest.mark.parametrize("seed", range(6))
def test_round_trips_with_numpy(tmp_path, seed):
    arrays = random_arrays(seed)
    (np.savez_compressed if seed % 2 else np.savez)(tmp_path / "theirs.npz", **arrays)
    assert_same(tk.load(tmp_path / "theirs.npz"), arrays)
    tk.save(tmp_path / "ours.npz", arrays)
    with np.load(tmp_path / "ours.npz") as loaded:
        assert_same({name: loaded[name].astype(arrays[name].dtype) for name in loaded}, arrays)
    for array in arrays.values():
        np.save(tmp_path / "one.npy", array)
        assert_same(tk.load(tmp_path / "one.npy"), array)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_array_in_fortran_order_that_is_larger_than_a_window(tmp_path, save):
    array = np.arange(1_300_000, dtype=">i4").reshape(13, 100, 1000).T
    save(tmp_path / "a.npz", a=array)
    with tk.open(tmp_path / "a.npz") as source:
        tk.save(tmp_path / "a.safetensors", source)
        assert np.array_equal(source["a"][3, ::-2], array[3, ::-2])
    assert np.array_equal(tk.load(tmp_path / "a.safetensors")["a"], array)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_every_flipped_bit_is_an_error_or_harmless(tmp_path, save):
    arrays, file = {"a": np.arange(3.0), "b": np.zeros(0)}, tmp_path / "a.npz"
    save(file, **arrays)
    for position in range(file.stat().st_size):
        flip_bit(file, position, position % 8)
        with contextlib.suppress(tk.CheckpointError):
            assert_same(tk.load(file), arrays)
        flip_bit(file, position, position % 8)


def test_a_pickle_that_is_refused_spoils_only_itself(tmp_path):
    deep = []
    for _ in range(150):
        deep = [deep, {}]
    np.savez(tmp_path / "a.npz", w=np.ones(1), options=np.array({"deep": deep}))
    with tk.open(tmp_path / "a.npz") as source:
        assert source["w"].read() == 1
        with pytest.raises(tk.UnsupportedError, match=r"'options'.*nested"):
            source["options"].read()


def test_sizes_are_checked_before_anything_is_allocated(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (2**45,)})
    (tmp_path / "a.npy").write_bytes(header.getvalue())
    with pytest.raises(tk.CorruptError, match="cut short"):
        tk.load(tmp_path / "a.npy")
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", header.getvalue())
        archive.infolist()[0].file_size = 2**49
    with pytest.raises(tk.UnsupportedError, match="past the limit"):
        tk.load(tmp_path / "a.npz")


@pytest.mark.parametrize(
    "array", [np.ones(1, ml_dtypes.bfloat16), np.ones(1, ml_dtypes.float8_e5m2), np.array([b"a"], object)]
)
def test_what_numpy_would_load_as_something_else_is_refused(tmp_path, array):
    with pytest.raises(tk.UnsupportedError, match="'w' as npz"):
        tk.save(tmp_path / "a.npz", {"w": array})


@pytest.mark.parametrize(
    ("name", "data", "error", "message"),
    [
        ("m.bin", b"GGUF\x03\0\0\0", tk.UnsupportedError, "GGUF"),
        ("m", b"\x08\x07\x12\x07pytorch\x1a\x032.0", tk.UnsupportedError, "ONNX"),
        ("m.pt", b"\x1f\x8b\x08\0\0\0", tk.UnsupportedError, "gzip"),
        ("m.safetensors", b"<!DOCTYPE html><html>", tk.CorruptError, "web page"),
        ("m.safetensors", b"\x10\0\0", tk.CorruptError, "cut short"),
        ("m.npz", b"", tk.CorruptError, "is empty"),
        ("m.h5", bytes(5000), tk.CorruptError, "zeros"),
        ("notes.txt", b"hello, world", tk.UnsupportedError, "no format"),
        ("orbax/_CHECKPOINT_METADATA", b"{}", tk.CorruptError, "none of its files"),
        ("orbax/checkpoint", b"version https://git-lfs.github.com/spec/v1", tk.CorruptError, "Git LFS"),
        ("folder/m.gguf", b"GGUF\x03\0\0\0", tk.UnsupportedError, "GGUF"),
        ("folder/notes.txt", b"hello", tk.NotFoundError, "holds 'notes.txt'"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, name, data, error, message):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(error, match=message):
        tk.open(tmp_path / name.split("/")[0])
