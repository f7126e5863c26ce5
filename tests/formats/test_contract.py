"""What every reader promises. To add a format, add a function that writes `TENSORS` in it."""

import concurrent.futures
import os
import pickle
import random
import shutil
import warnings

import numpy as np
import orbax_files
import pytest
from helpers import assert_same, flip_bit, run_python

import tensorkeep as tk

RNG = np.random.default_rng(0)
TENSORS = {
    "large": RNG.standard_normal((700, 500)).astype(np.float32),
    "cube": RNG.integers(-9, 9, (3, 4, 5)),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), np.float32),
}


def in_torch():
    torch = pytest.importorskip("torch")
    return torch, {name: torch.from_numpy(array) for name, array in TENSORS.items()}


def write_torch(path, **options):
    torch, tensors = in_torch()
    torch.save(tensors, path, **options)


def write_safetensors(path):
    pytest.importorskip("safetensors.numpy").save_file(TENSORS, path)


def write_shards(path):
    tk.save(path, TENSORS, format="huggingface", max_shard_bytes=999)


def write_dcp(path):
    tensors = in_torch()[1]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pytest.importorskip("torch.distributed.checkpoint").save(tensors, checkpoint_id=path, no_dist=True)


def write_npz(path, save=np.savez):
    with path.open("wb") as file:
        save(file, **TENSORS)


def write_hdf5(path):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.update(TENSORS)


def write_flax(path):
    msgpack = pytest.importorskip("msgpack")

    def packed(array):
        return msgpack.ExtType(1, msgpack.packb((array.shape, array.dtype.name, array.tobytes())))

    path.write_bytes(msgpack.packb({name: packed(array) for name, array in TENSORS.items()}))


def write_orbax(path, **options):
    # The largest file is then one of values, as in a real checkpoint.
    orbax_files.write_tree(path, TENSORS, chunks={"large": (350, 500)}, **options)


# The format's name, whether it has checksums, and the writer.
SAMPLES = {
    "ours": ("tensorkeep", True, lambda path: tk.save(path, TENSORS)),
    "safetensors": ("safetensors", False, write_safetensors),
    "huggingface": ("huggingface", False, write_shards),
    "npz": ("npz", True, write_npz),
    "npz, compressed": ("npz", True, lambda path: write_npz(path, np.savez_compressed)),
    "torch": ("torch", True, write_torch),
    "torch, legacy": ("torch", False, lambda path: write_torch(path, _use_new_zipfile_serialization=False)),
    "dcp": ("dcp", True, write_dcp),
    "tensorflow": ("tensorflow", True, lambda path: tk.save(path, TENSORS, format="tensorflow")),
    "keras": ("keras", False, write_hdf5),
    "flax": ("flax", False, write_flax),
    "orbax": ("orbax", False, write_orbax),
    "orbax, plain": ("orbax", False, lambda path: write_orbax(path, ocdbt=False)),
    "orbax, plain zarr 3": ("orbax", False, lambda path: write_orbax(path, ocdbt=False, zarr3=True)),
    "pickle": ("pickle", False, lambda path: path.write_bytes(pickle.dumps(TENSORS))),
}


class Sample:
    def __init__(self, name, folder):
        self.format, self.has_checksums, write = SAMPLES[name]
        folder.mkdir()
        self.folder, self.path = folder, folder / "no suffix"
        write(self.path)
        self.files = sorted((file for file in folder.rglob("*") if file.is_file()), key=os.path.getsize)
        self.largest = self.files[-1]


@pytest.fixture(params=SAMPLES)
def sample(request, tmp_path):
    return Sample(request.param, tmp_path / "sample")


def blanks():
    return {name: np.zeros_like(array) for name, array in TENSORS.items()}


def test_the_content_decides_and_each_entry_reads(sample):
    with tk.open(sample.path) as source:
        assert (source.format, sorted(source)) == (sample.format, sorted(TENSORS))
        for name, array in TENSORS.items():
            entry = source[name]
            assert (entry.is_tensor, entry.shape, entry.dtype) == (True, array.shape, array.dtype)
            assert_same(entry.read(), array)
        for index in (np.s_[690:], np.s_[::-7, 3], np.s_[5, 5], np.s_[:0]):
            assert_same(source["large"][index], TENSORS["large"][index])
        assert "absent" not in source


def test_restore_load_and_save_work_on_it(sample, path):
    state = blanks() | {"large": np.zeros((500, 700), np.float32).T}
    tk.restore(sample.path, state).assert_consumed()
    assert_same(state, TENSORS)
    assert_same(tk.load(sample.path, blanks()), TENSORS)
    with tk.open(sample.path) as source:
        tk.save(path, source)
    assert_same(dict(sorted(tk.load(path).items())), dict(sorted(TENSORS.items())))


def test_opening_reads_no_tensor_data(sample, monkeypatch):
    if sample.format == "pickle":
        pytest.skip("a pickle has no index")
    counts, real = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(real(*arguments)) or counts[-1])
    with tk.open(sample.path) as source:
        assert source["large"].shape == (700, 500)
    assert 0 < sum(counts) < TENSORS["large"].nbytes / 4


def test_values_are_independent_of_the_files(sample):
    root = tk.Checkpoint()
    root.restore(sample.path)
    with tk.open(sample.path) as source:
        shutil.rmtree(sample.folder)
        first = source["cube"].read()
        first += 1
        assert_same(source["cube"].read(), TENSORS["cube"])
    root.large = blanks()["large"]
    assert_same(root.large, TENSORS["large"])
    if sample.format != "pickle":  # Its arrays are in memory.
        with pytest.raises(tk.CheckpointError, match="closed"):
            source["large"].read()


def test_threads_may_read_at_once(sample):
    with tk.open(sample.path) as source, concurrent.futures.ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(source["large"].__getitem__, range(699, 0, -50)))
    assert_same(np.stack(rows), TENSORS["large"][699:0:-50])


def test_verify_finds_a_flipped_bit_or_says_that_it_cannot(sample):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tk.verify(sample.path)
    assert ["not checked" in str(each.message) for each in caught] == [True] * (not sample.has_checksums)
    if sample.has_checksums:
        flip_bit(sample.largest, sample.largest.stat().st_size // 2)
        for read in (tk.verify, tk.load, lambda path: tk.open(path)["large"][300:400]):
            with pytest.raises(tk.CorruptError, match="'large'"):
                read(sample.path)


@pytest.mark.parametrize("share", [0, 0.00001, 0.5, 0.99999])
def test_a_cut_file_is_an_error_before_anything_changes(sample, share):
    os.truncate(sample.largest, int(share * sample.largest.stat().st_size))
    state = blanks()
    with pytest.raises(tk.CheckpointError, match="no suffix"):
        tk.restore(sample.path, state)
    assert not any(array.any() for array in state.values())


def test_an_lfs_pointer_is_named(sample):
    sample.largest.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 99\n")
    with pytest.raises(
        tk.CorruptError, match="damaged" if sample.format == "tensorkeep" else "Git LFS pointer"
    ):
        tk.load(sample.path)


def test_damaged_headers_give_only_our_errors(sample):
    rng = random.Random(1)
    for _ in range(25):
        file = rng.choice(sample.files)
        position, bit = rng.choice([1, -1]) * rng.randrange(400), rng.randrange(8)
        flip_bit(file, position, bit)
        try:
            loaded = tk.load(sample.path)
            if sample.has_checksums and not file.name.endswith(".metadata"):  # DCP's has no checksum
                assert_same({name: loaded[name] for name in TENSORS}, TENSORS)
        except tk.CheckpointError:
            pass
        flip_bit(file, position, bit)


def test_a_step_is_only_for_runs(sample):
    with pytest.raises(tk.NotFoundError, match="step 3"):
        tk.open(sample.path, step=3)


@pytest.mark.processes
def test_no_framework_is_needed(tmp_path):
    paths = [Sample(name, tmp_path / name).path for name in SAMPLES]
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["torch", "tensorflow", "keras", "jax", "flax", "safetensors"]))
        import tensorkeep as tk
        print({int(tk.load(path)["cube"].sum()) for path in sys.argv[1:]})
    """
    assert run_python(code, *paths).stdout == f"{{{TENSORS['cube'].sum()}}}\n"


@pytest.mark.parametrize("format", ["npz", "torch", "tensorflow"])
def test_one_checksum_is_checked_when_threads_share_a_tensor(path, monkeypatch, format):
    monkeypatch.setattr("tensorkeep.formats.common.files._TASK_BYTES", 300_000)
    tk.save(path, {"large": TENSORS["large"]}, format=format)
    assert_same(tk.load(path)["large"], TENSORS["large"])
    file = max(path.parent.iterdir(), key=os.path.getsize)
    for position in (5000, 700_000, 1_399_000):
        flip_bit(file, position)
        with pytest.raises(tk.CorruptError, match="'large'"):
            tk.load(path)
        flip_bit(file, position)
