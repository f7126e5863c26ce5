import json
import os
import random
from collections import deque

import numpy as np
import pytest
from helpers import assert_same, data_files, flip_bit, rewrite_index, rewrite_manifest
from ordeals import place, save, save_on_two_machines, state_of, version_of

import tensorkeep as tk

TREE = {"first": np.arange(4.0), "second": np.arange(3), "step": 3}
READERS = [tk.open, tk.load, tk.verify, lambda path: tk.restore(path, {})]


def blank():
    return {"first": np.zeros(4), "second": np.zeros(3, int), "step": 0}


@pytest.fixture
def saved(path):
    tk.save(path, TREE)
    return path


@pytest.mark.parametrize("read", READERS)
def test_places_that_hold_no_checkpoint(path, read):
    with pytest.raises(FileNotFoundError, match=r"checkpoint.*does not exist"):
        read(path)
    path.mkdir()
    with pytest.raises(tk.NotFoundError, match="is no checkpoint"):
        read(path)
    (path / "manifest.json").write_text('{"name": "a web app", "version": 3}')
    with pytest.raises(tk.NotFoundError, match="another program"):
        read(path)
    (path / "notes.txt").write_text("not a checkpoint")
    with pytest.raises(tk.UnsupportedError, match="is a file"):
        read(path / "notes.txt")
    with pytest.raises(tk.UnsupportedError, match="ftp://"):
        read("ftp://127.0.0.1/run")


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "model.safetensors"])
def test_a_save_refuses_a_folder_with_other_files(path, name):
    path.mkdir()
    (path / name).write_text("{}")
    with pytest.raises(tk.UnsupportedError, match=name):
        tk.save(path, TREE)
    with pytest.raises(tk.UnsupportedError, match="a file is in the way"):
        tk.save(path / name, TREE, format="tensorkeep")
    assert [file.read_text() for file in path.iterdir()] == ["{}"]


def test_another_format_is_not_passed_off(tmp_path):
    with pytest.raises(tk.UnsupportedError, match=r"\.onnx"):
        tk.save(tmp_path / "model.onnx", TREE)
    with pytest.raises(tk.UnsupportedError, match="'pickle'"):
        tk.save(tmp_path / "model", TREE, format="pickle")
    assert not list(tmp_path.iterdir())


@pytest.fixture(params=["one writer", "two writers"])
def twins(request, tmp_path):
    """Two saves of one state with other values, and the first one's files."""
    for version in (1, 2):
        (save if request.param == "one writer" else save_on_two_machines)(tmp_path / str(version), version)
    folders = [place(tmp_path / version) for version in "12"]
    return *folders, sorted(folders[0].iterdir())


def assert_refused(folder, file, *, changes_nothing, error=tk.CorruptError):
    state = state_of(0)
    for read in (tk.verify, tk.load, lambda path: tk.restore(path, state)):
        with pytest.raises(error, match=file and file.name):
            read(folder)
    if changes_nothing:
        assert_same(state, state_of(0))


@pytest.mark.slow
def test_every_flipped_bit_is_found(twins, long, record_property):
    (folder, _, files), rng, flips = twins, random.Random(0), 0
    for file in files:
        for position in range(file.stat().st_size):
            for bit in range(8) if long else [rng.randrange(8)]:
                flip_bit(file, position, bit)
                assert_refused(folder, file, changes_nothing=False)
                flip_bit(file, position, bit)
                flips += 1
    assert version_of(folder) == 1
    record_property("flipped bits", flips)


@pytest.mark.slow
def test_cut_grown_and_missing_files_are_found_before_anything_changes(twins):
    folder, _, files = twins
    for file in files:
        whole = file.read_bytes()
        for contents in (whole + b"\0", bytes(len(whole))):
            file.write_bytes(contents)
            assert_refused(folder, file, changes_nothing=True)
        file.write_bytes(whole)
        for length in reversed(range(len(whole))):
            os.truncate(file, length)
            assert_refused(folder, file, changes_nothing=True)
        file.unlink()
        error = tk.NotFoundError if file.name == "manifest.json" else tk.CorruptError
        assert_refused(folder, file, changes_nothing=True, error=error)
        file.write_bytes(whole)


def test_a_file_of_another_save_or_writer_is_found(twins):
    folder, other, files = twins
    for file in files:
        whole = file.read_bytes()
        for impostor in {each.read_bytes() for each in (*other.iterdir(), *files)} - {whole}:
            file.write_bytes(impostor)
            assert_refused(folder, None, changes_nothing=False)
        file.write_bytes(whole)


def test_damage_names_its_key_and_spares_the_others(saved):
    flip_bit(data_files(saved)[0])
    with pytest.raises(tk.CorruptError, match=r"affects 'second'\..*partly overwritten"):
        tk.restore(saved, blank())
    assert_same(tk.open(saved)["first"].read(), TREE["first"])
    flip_bit(data_files(saved)[0], -30)
    with pytest.raises(tk.CorruptError, match="affects 'first', 'second'"):
        tk.verify(saved)
    with pytest.raises(tk.CorruptError):
        tk.save(saved.with_name("copy"), tk.open(saved))
    assert not saved.with_name("copy").exists()


def test_a_file_that_is_cut_while_it_is_open(saved):
    with tk.open(saved) as source:
        os.truncate(data_files(saved)[0], 10)
        with pytest.raises(tk.CorruptError, match="cut short"):
            source["first"].read()


def test_a_damaged_checkpoint_can_be_replaced(saved):
    flip_bit(saved / "manifest.json")
    tk.save(saved, blank())
    assert_same(tk.load(saved), blank())


@pytest.mark.parametrize("sealed", [True, False])
def test_a_newer_format_is_refused_by_name_and_not_overwritten(saved, sealed):
    rewrite_manifest(saved, lambda manifest: manifest.update(version=3))
    if not sealed:
        (saved / "manifest.json").write_text(json.dumps(json.loads((saved / "manifest.json").read_text())))
    for call in (*READERS, lambda path: tk.save(path, TREE)):
        with pytest.raises(tk.UnsupportedError, match=r"version 3.*Upgrade"):
            call(saved)


def test_a_flipped_bit_in_the_version_is_damage(saved):
    manifest = saved / "manifest.json"
    flip_bit(manifest, manifest.read_text().index('"version":1') + 10, 1)
    with pytest.raises(tk.CorruptError):
        tk.load(saved)


def test_sizes_are_checked_against_the_file_before_allocating(saved):
    rewrite_manifest(saved, lambda manifest: manifest["specs"][0].update(shape=[2**50]))
    with pytest.raises(tk.CorruptError, match="wrong size"):
        tk.load(saved)
    with pytest.raises(tk.CorruptError, match="wrong size"):
        tk.open(saved)["first"][1:]

    def agree(index):
        index["files"][0]["sizes"][0] = 2**37
        index["files"][0]["checksums"] = "0" * 32 * (2**17 + 1)

    rewrite_manifest(saved, lambda manifest: manifest["specs"][0].update(shape=[2**34]))
    rewrite_index(saved, agree)
    for read in (tk.load, lambda path: tk.open(path)["first"].read()):
        with pytest.raises(tk.CorruptError, match="bytes instead of"):
            read(saved)


@pytest.mark.parametrize(
    "traits", [{"byte_order": ">int32"}, {"byte_order": "string"}, {"byte_order": {}}, {"framework": []}]
)
def test_traits_that_do_not_fit_their_tensor_are_damage(path, traits):
    tk.save(path, np.full(2, 0.5, ">f4"))
    rewrite_manifest(path, lambda manifest: manifest["specs"][0]["traits"].update(traits))
    with pytest.raises(tk.CorruptError, match="malformed"):
        tk.load(path)


@pytest.mark.parametrize(
    ("value", "old", "new", "message"),
    [
        (np.random.default_rng(0), '"numpy.Generator"', "null", "no name"),
        (np.random.default_rng(0), '"uinteger"', '"other"', "stored at 'it'"),
        (np.random.default_rng(0), '{"value": 4}', '{"value": 16777216}', "pool"),
        (deque([np.ones(1)], 77), '"maxlen": 77', '"maxlen": -1', "stored at 'it'"),
    ],
)
def test_a_record_that_makes_no_value_is_refused(path, value, old, new, message):
    tk.save(path, {"it": value})
    rewrite_manifest(
        path, lambda manifest: manifest.update(json.loads(json.dumps(manifest).replace(old, new)))
    )
    with pytest.raises(tk.CheckpointError, match=message):
        tk.load(path)


def test_nonsense_under_a_valid_checksum_gives_only_our_errors(saved):
    nonsense = [None, -1, 2**70, 1.5, "", "../x", [], [[]], {}, {"value": {"x": 1}}, True]
    originals = {file: file.read_bytes() for file in saved.glob("*.json")}
    rng = random.Random(0)

    def spoil(data):
        while True:
            name = rng.choice(list(data) if isinstance(data, dict) else range(len(data)))
            if not isinstance(data[name], dict | list) or not data[name] or rng.random() < 0.2:
                data[name] = rng.choice(nonsense)
                return
            data = data[name]

    refused = 0
    for _ in range(600):
        rng.choice([rewrite_manifest, rewrite_manifest, rewrite_index])(saved, spoil)
        try:
            tk.load(saved)
        except tk.CheckpointError:
            refused += 1
        for file, data in originals.items():
            file.write_bytes(data)
    assert refused > 300
