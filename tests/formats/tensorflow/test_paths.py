"""Which checkpoint a path means."""

import os

import numpy as np
import pytest
from tensorflow_files import write_legacy

import tensorkeep as tk
from tensorkeep.formats import tensorflow
from tensorkeep.formats.common.location import Location
from tensorkeep.storage import locate_parent


def save(prefix, value, **options):
    tk.save(prefix, {"step": value}, format="tensorflow", **options)


def step_at(path, **options):
    with tk.open(path, **options) as source:
        return source["step"].read()


@pytest.fixture
def run(tmp_path):
    """Its state file names step 20, which is neither the highest nor the last in the alphabet."""
    for step in (9, 100, 20):
        save(tmp_path / "run" / f"model.ckpt-{step}", step, state_file=True)
    return tmp_path / "run"


@pytest.mark.parametrize("suffix", ["", ".index", ".meta", ".data-00000-of-00001"])
def test_any_file_stands_for_its_prefix(run, suffix):
    (run / "model.ckpt-9.meta").write_bytes(b"\x0a\x00")
    assert step_at(run / f"model.ckpt-9{suffix}") == 9


@pytest.mark.parametrize("inner", ["", "saved_model.pb", "variables", "variables/variables"])
def test_a_saved_model_opens_its_variables(tmp_path, inner):
    save(tmp_path / "variables" / "variables", 3)
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01\x12\x00")
    assert step_at(tmp_path / inner) == 3


def test_a_saved_model_without_variables_says_so(tmp_path):
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01\x12\x00")
    with pytest.raises(tk.NotFoundError, match="SavedModel without variables"):
        tk.open(tmp_path)


@pytest.mark.parametrize(
    "name", ["", "m-5", "m-5-?????-of-00002", "m-5-?????-of-?????", "m-5-00001-of-00002"]
)
def test_v1_shards_are_found_by_any_of_their_names(tmp_path, name):
    for shard, key in enumerate("ab"):
        write_legacy(tmp_path / f"m-5-0000{shard}-of-00002", {key: np.float32([shard])})
    assert tk.load(tmp_path / name) == {"a": 0, "b": 1}
    (tmp_path / "m-5-00000-of-00002").unlink()
    with pytest.raises(tk.CorruptError, match="m-5-00000-of-00002 is missing"):
        tk.open(tmp_path / name)


def test_two_sets_of_v1_shards_are_not_mixed(tmp_path):
    for name in ("m-00000-of-00001", "m-00000-of-00002", "m-00001-of-00002"):
        write_legacy(tmp_path / name, {name: np.float32([1])})
    assert list(tk.open(tmp_path / "m-00000-of-00001")) == ["m-00000-of-00001"]
    with pytest.raises(tk.UnsupportedError, match="several sets of shards"):
        tk.open(tmp_path / "m")


def test_a_run_opens_what_its_state_file_names_or_a_step(run):
    assert [step_at(run), step_at(run / "checkpoint"), step_at(run, step=100)] == [20, 20, 100]
    with pytest.raises(tk.NotFoundError, match=r"no checkpoint of step 7\..* It has the steps 9, 20, 100"):
        tk.open(run, step=7)
    with pytest.raises(tk.NotFoundError, match="not a run"):
        tk.open(run / "model.ckpt-9", step=20)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(
    "written",
    [
        '"modèle-9"',
        r'"mod\303\250le-9"',
        "'./modèle-9'  # the best",
        '"/gone/run/modèle-9"',
        '"gs://bucket/run/modèle-9"',
        r'"C:\\runs\\new\\modèle-9"',
        r'"C:\runs\new\modèle-9"',
        '"D:modèle-9.index"',
        "\u201cmodèle-9\u201d",
        "modèle-9",
    ],
)
def test_a_state_file_may_be_moved_or_edited(run, written, encoding):
    save(run / "modèle-9", -9)
    text = f'# model_checkpoint_path: "model.ckpt-100"\r\nmodel_checkpoint_path : {written}\r\n'
    (run / "checkpoint").write_bytes(text.encode(encoding))
    assert step_at(run) == step_at(run / "checkpoint") == -9


def test_a_state_file_leads_into_subfolders_but_never_outside(run, tmp_path):
    save(tmp_path / "model.ckpt-9", -1)
    save(run / "best" / "model.ckpt-9", -2)
    for folder, value in ((tmp_path, 9), ("..", 9), ("best", -2), (run / "best", -2)):
        (run / "checkpoint").write_text(f'model_checkpoint_path: "{folder}/model.ckpt-9"')
        assert step_at(run) == value


@pytest.mark.parametrize("text", ['model_checkpoint_path: "model.ckpt-500"', "", "\0\0\0"])
def test_a_state_file_that_leads_nowhere_is_damage(run, text):
    (run / "checkpoint").write_text(text)
    for call in (tk.open, tk.verify):
        with pytest.raises(tk.CorruptError, match=r"such as model\.ckpt-100, by its path or with step="):
            call(run)
    assert step_at(run / "model.ckpt-100") == 100
    tk.open(run, step=100).close()


def test_without_a_state_file_the_highest_step_is_the_latest(run):
    (run / "checkpoint").unlink()
    assert step_at(run) == 100
    save(run / "final", 0)
    with pytest.raises(tk.UnsupportedError, match="100 is meant, or 'final'"):
        tk.open(run)


def test_several_unnumbered_prefixes_are_listed(tmp_path):
    save(tmp_path / "best", 1)
    assert step_at(tmp_path) == 1
    save(tmp_path / "last", 2)
    with pytest.raises(tk.UnsupportedError, match="'best', 'last'"):
        tk.open(tmp_path)


def test_a_damaged_latest_is_reported_and_not_passed_over(run):
    (run / "model.ckpt-20.index").write_bytes(b"")
    with pytest.raises(tk.CorruptError, match=r"model\.ckpt-20\.index is cut short"):
        tk.open(run)


def test_a_state_file_alone_is_no_checkpoint(tmp_path):
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "gone-1"')
    with pytest.raises(tk.NotFoundError, match="'gone-1'"):
        tk.open(tmp_path)


def test_other_programs_files_are_not_claimed(tmp_path):
    names = ["checkpoint", "checkpoint_1", "words.index", "train-00000-of-00001", "model.ckpt", "x" * 255]
    for name in names:
        (tmp_path / name).write_bytes(b"\x81\xa1w\x01" * 20)
    paths = [tmp_path / name for name in ("", "train", *names)]
    assert [path for path in paths if tensorflow.recognises(Location(*locate_parent(path)))] == []


def test_a_later_file_of_another_format_at_the_prefix_comes_first(tmp_path):
    save(tmp_path / "model", 1)
    tk.save(tmp_path / "model", {"step": 2}, format="safetensors")
    assert [step_at(tmp_path / "model"), step_at(tmp_path / "model.index")] == [2, 1]
    before = sorted(os.listdir(tmp_path))
    with pytest.raises(tk.UnsupportedError, match="another format"):
        save(tmp_path / "model", 3)
    assert sorted(os.listdir(tmp_path)) == before
