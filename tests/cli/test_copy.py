"""`tensorkeep copy`: between any two places, checked on the way, and committed last."""

import itertools
import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import mounts
import numpy as np
import pytest
from corpus import READABLE, assert_matches, expected, needs_corpus, path_of
from helpers import assert_same, data_files, flip_bit, run_python, snapshot, without_later_records

import tensorkeep as tk
from tensorkeep import api
from tensorkeep.catalog.copying import checkpoint
from tensorkeep.cli import main
from tensorkeep.distributed import ProcessGroup
from tensorkeep.storage import local, locate
from tests.formats.test_contract import SAMPLES, TENSORS, Sample


@pytest.fixture
def copy(capsys, tmp_path, monkeypatch):
    """Gives the result for each checkpoint, or the complaint. The last complaints are in `copy.said`."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        found = main(["copy", "--json", *map(str, arguments)])
        out, run.said = capsys.readouterr()
        assert found == status, run.said
        return [each["result"] for each in json.loads(out)] if out else run.said

    return run


def state_of(step):
    w = np.arange(3000.0) + step
    return {"w": w, "tied": w, "none": np.zeros((0, 2)), "words": np.array([b"a", b""], object), "step": step}


def train(folder, steps, *, back_to=None, add=0, **rules):
    with tk.CheckpointManager(folder, background=False, **rules) as manager:
        manager.resume(state_of(0), step=back_to)
        for step in steps:
            manager.save(step, state_of(step + add), metrics={"loss": step})


def stored_steps(folder):
    manager = tk.CheckpointManager(folder)
    return {step: tk.load(manager.path(step))["step"] for step in manager.steps}


def test_a_run_goes_to_a_bucket_and_back(copy, s3):
    train("run", [1, 2], keep_last=5, keep_best=tk.Best("loss"))
    tk.report_metrics("run", 2, {"loss": 0})
    before = snapshot("run")
    assert copy("run", f"{s3.url}/a") == ["copied"] * 2
    assert snapshot("run") == before
    train("run", [3], keep_last=5, keep_best=tk.Best("loss"))
    tk.report_metrics("run", 1, {"loss": -1})
    assert copy("run", f"{s3.url}/a") == ["already there", "already there", "copied"]
    assert copy(f"{s3.url}/a", f"{s3.url}/b") == copy(f"{s3.url}/b", "back") == ["copied"] * 3
    assert copy("back", "run") == ["already there"] * 3
    assert len(os.listdir("run/tensorkeep-metrics")) == 2
    tk.verify("back")
    assert tk.CheckpointManager("back").best_step == 1
    assert_same(tk.load("back"), tk.load("run"))
    assert [file.read_bytes() for file in data_files("back/step-00000002")] == [
        file.read_bytes() for file in data_files("run/step-00000002")
    ]
    train("back", [4])
    assert stored_steps("back") == {1: 1, 2: 2, 3: 3, 4: 4}
    assert copy("run", "back") == ["already there"] * 3
    assert "later step of its own, 4" in copy.said


def test_one_checkpoint(copy, s3, capsys):
    state = {"large": np.random.default_rng(0).random(2_200_000), **state_of(1)}
    tk.save("one", state, metadata={"by": "me"})
    assert copy("one", s3.url) == ["copied"]
    assert_same(tk.load(s3.url), tk.load("one"))
    assert tk.open(s3.url).metadata == {"by": "me"}
    train("run", [1, 2], keep_last=2, keep_best=tk.Best("loss"))
    assert copy("run", s3.url, "--step", "best") == ["copied"]
    assert (tk.load(s3.url)["step"], len(s3.keys())) == (1, 4)
    assert main(["copy", s3.url, "two"]) == 0
    assert capsys.readouterr().out.endswith("two: copied, 24.3 kB\n")


def test_two_stores_with_one_bucket_name(copy, s3, proxy):
    tk.save(s3.url, state_of(1))
    proxy.forget()
    direct = f"endpoint={s3.endpoint}"
    assert copy(s3.url, f"{s3.url}-2", "--src-option", direct, "--dst-option", direct) == ["copied"]
    assert not proxy.requests
    assert copy(s3.url, s3.url, "--dst-option", direct) == ["already there"]
    assert "NAME=VALUE" in copy(s3.url, "x", "--src-option", "endpoint", status=2)


def test_to_a_mount_that_cannot_rename(copy, monkeypatch):
    train("run", [1, 2])
    tk.report_metrics("run", 1, {"loss": 0})
    refused = mounts.restrict(monkeypatch)
    assert copy("run", "mount") == ["copied"] * 2
    assert refused["replace"] == 3
    assert stored_steps("mount") == {1: 1, 2: 2}


class KeyValueStore(dict):
    put, has = dict.__setitem__, dict.__contains__

    def remove(self, key):
        self.pop(key, None)


def test_a_checkpoint_of_many_writers(copy, s3, monkeypatch):
    whole, store = np.arange(3000.0).reshape(3, -1), KeyValueStore()

    def save(rank):
        state = {
            "w": tk.Shard(whole[rank : rank + 1], (rank, 0), whole.shape),
            "own": tk.PerRank(whole[rank]),
        }
        tk.save(f"{s3.url}/many", state, distributed=ProcessGroup(store, rank, 3), timeout=60)

    with monkeypatch.context() as patch, ThreadPoolExecutor(3) as pool:
        patch.setattr(api, "process_group_for", lambda process_group: process_group)
        list(pool.map(save, range(3)))
    assert copy(f"{s3.url}/many", "many") == copy("many", "back") == ["copied"]
    assert len(os.listdir("back")) == len(os.listdir("many")) == 7
    assert_same(tk.load("back"), tk.load(f"{s3.url}/many"))
    assert_same(tk.load("back")["w"], whole)
    flip_bit(data_files("many")[2])
    assert "damaged" in copy("many", "third", status=1)
    assert not os.path.exists("third")


def test_damage_anywhere_is_not_copied(copy):
    train("run", [1, 2, 3])
    rng = random.Random(0)
    for file in sorted(Path("run/step-00000002").iterdir()):
        for position in (20, -1, rng.randrange(file.stat().st_size)):
            flip_bit(file, position)
            assert copy("run", "copy", status=1) == ["copied", "source damaged", "copied"]
            assert "step-00000002 is damaged" in copy.said
            assert sorted(os.listdir("copy")) == ["step-00000001", "step-00000003"]
            flip_bit(file, position)
            shutil.rmtree("copy")


def test_a_damaged_copy_is_mended_but_never_from_damage(copy):
    train("run", [1, 2])
    copy("run", "copy")
    data_files("copy/step-00000001")[0].unlink()
    flip_bit(data_files("copy/step-00000002")[0])
    assert copy("run", "copy") == ["copied", "already there"]
    assert copy("run", "copy", "--recheck") == ["already there", "copied"]
    tk.verify("copy")
    flip_bit(data_files("run/step-00000001")[0])
    flip_bit(Path("run/step-00000002/manifest.json"), 200)
    before = snapshot("copy")
    assert copy("run", "copy", "--recheck", status=1) == ["already there", "source damaged"]
    assert snapshot("copy") == before


@pytest.mark.processes
@pytest.mark.skipif(not os.path.exists("/proc/self/ns/pid"), reason="only Linux can tell a dead writer")
def test_a_copy_that_is_killed_at_any_sync_is_whole_so_far_and_can_be_finished(copy):
    train("run", [1, 2])
    code = """
        import itertools, os
        from tensorkeep.cli import main

        for last in itertools.count():
            if not (child := os.fork()):
                syncs = itertools.count()
                os.fsync = lambda file: next(syncs) == last and os._exit(9)
                os._exit(main(["copy", "run", f"copy-{last}"]))
            if not os.waitpid(child, 0)[1]:
                break
    """
    run_python(code)
    found = set()
    for number in itertools.takewhile(lambda n: os.path.exists(f"copy-{n}"), itertools.count(1)):
        found.add(tuple(stored_steps(folder := f"copy-{number}").items()))
        copy("run", folder)
        assert stored_steps(folder) == {1: 1, 2: 2}
        assert len([file for file in snapshot(folder) if file.suffix != ".writing"]) == 7
    assert found == {(), ((1, 1),), ((1, 1), (2, 2))}


def before_each_write(monkeypatch, actions):
    """Does the next of the actions whenever a copy is about to write its files."""
    real, actions = checkpoint._write_files, iter(actions)

    def write(*arguments):
        next(actions, lambda: None)()
        real(*arguments)

    monkeypatch.setattr(checkpoint, "_write_files", write)


def test_two_copies_at_once(copy, monkeypatch):
    train("run", [1])
    before_each_write(monkeypatch, [partial(copy, "run", "copy")])
    assert copy("run", "copy") == ["copied"]
    assert (stored_steps("copy"), len(snapshot("copy"))) == ({1: 1}, 4)


def test_a_run_that_moves_on_during_its_copy(copy, monkeypatch):
    train("run", [1], keep_last=1)
    before_each_write(monkeypatch, [partial(train, "run", [2], keep_last=1)])
    assert copy("run", "copy") == ["source deleted", "copied"]
    assert os.listdir("copy") == ["step-00000002"]
    before_each_write(monkeypatch, (partial(train, "run", [n], keep_last=1) for n in itertools.count(3)))
    assert "faster than they are copied" in copy("run", "slow", status=2)


def test_a_mirror_follows_a_run_that_goes_back_or_saves_again(copy):
    train("run", [1, 2, 3])
    copy("run", "copy")
    train("run", [3], add=10)
    assert copy("run", "copy") == ["already there", "already there", "copied"]
    train("run", [2], back_to=1, add=20)
    assert copy("run", "copy") == ["already there", "copied"]
    assert stored_steps("copy") == stored_steps("run") == {1: 1, 2: 22}
    copy("run", "fresh")
    assert len(os.listdir("fresh")) == 2


def test_another_run_is_not_overwritten(copy):
    train("run", [1, 2])
    train("other", [2, 3], add=10)
    train("branched", [1, 2])
    train("branched", [2], back_to=1)
    train("later", [5, 6])
    train("forked", [1, 2, 3])
    train("forked", [3], back_to=2)
    before = snapshot(".")
    assert "other checkpoints of the steps 2," in copy("run", "other", status=2)
    assert "other checkpoints of the steps 5, 6," in copy("branched", "later", status=2)
    assert "cannot be one run" in copy("branched", "forked", "--overwrite", status=2)
    assert snapshot(".") == before
    assert copy("run", "other", "--overwrite") == ["copied"] * 2
    assert stored_steps("other") == {1: 1, 2: 2, 3: 13}


@pytest.mark.parametrize("has_origin", [True, False])
@pytest.mark.parametrize("theirs", [[15, 25], [1, 2], [40, 50]])
def test_two_runs_are_not_shuffled_into_one(copy, theirs, has_origin):
    train("run", [10, 20, 30])
    train("other", theirs)
    for folder in () if has_origin else ("run", "other"):
        without_later_records(folder)
    copy("other", "mirror")
    before = snapshot(".")
    for target in ("other", "mirror"):
        assert "may be another run" in copy("run", target, status=2)
    assert snapshot(".") == before


def test_a_mirror_is_known_after_all_its_steps_have_been_deleted_at_the_source(copy):
    train("run", [1, 2], keep_last=1)
    copy("run", "mirror")
    train("run", [3, 4, 5], keep_last=1)
    assert copy("run", "mirror") == ["copied"]
    assert stored_steps("mirror") == {2: 2, 5: 5}


def test_two_forks_that_have_no_step_in_common(copy):
    train("run", [1, 2])
    copy("run", "fork")
    train("fork", [3, 4], keep_last=1)
    train("run", [3, 4, 5], keep_last=1)
    assert "other checkpoints of the steps 4," in copy("run", "fork", status=2)


@pytest.mark.parametrize("theirs", [25, 35])
def test_a_copy_that_has_been_trained_on_is_another_run(copy, theirs):
    train("run", [10, 20])
    copy("run", "fork")
    train("run", [30])
    train("fork", [theirs], add=100)
    assert "only one of the two has ever had" in copy("run", "fork", status=2)


def test_runs_of_other_tools_are_not_shuffled_either(copy):
    train("run", [1])
    for name in ("a/ckpt-1", "a/ckpt-3", "b/ckpt-2"):
        tk.save(name, {"w": np.ones(2)}, format="tensorflow", state_file=True)
    before = snapshot(".")
    assert "no file in common" in copy("a", "b", status=2)
    assert "ckpt-2" in copy("run", "b", status=2)
    assert snapshot(".") == before


def test_bad_calls_change_nothing(copy):
    train("run", [1])
    tk.save("one", state_of(1))
    for name in ("a", "b"):
        tk.save(name, {name: np.arange(300.0), "c": np.ones(300)}, format="huggingface", max_shard_bytes=3000)
    tk.save("whole", {"w": np.zeros(3)}, format="huggingface")
    Path("file").write_text("mine")
    before = snapshot(".")
    for line, message in {
        "absent x": "absent",
        "file x": "file",
        "run run/": "itself",
        "one one/inner": "inside it",
        "run one": "one checkpoint, not a run",
        "one run": "which no checkpoint has",
        "one run/step-00000001": "a step of a run",
        "one x.safetensors": "tensorkeep convert",
        "run file": "is a file",
        "one file": "a file is in the way",
        "run x --step 7": "no checkpoint of step 7",
        "a run": "another checkpoint",
        "a whole": "another checkpoint",
        "a b": "--overwrite",
        "a file": "a file is in the way",
        "a/model.safetensors.index.json x": "several files",
        "whole/model.safetensors .": "is a folder",
        "run ftp://host/x": "ftp:// URLs are not supported",
    }.items():
        assert message in copy(*line.split(), status=2), line
    assert snapshot(".") == before


def test_what_is_left_out_is_named(copy):
    train("run", [1])
    for name in ("run/config.yaml", "run/step-00000001/notes.txt"):
        Path(name).write_text("mine")
    assert copy("run", "copy") == ["copied"]
    assert "not 'config.yaml'" in copy.said
    assert "not 'notes.txt'" in copy.said


@pytest.mark.parametrize("name", [name for name in SAMPLES if name != "ours"])
def test_other_formats(copy, s3, tmp_path, name):
    sample = Sample(name, tmp_path / "sample")
    assert copy(sample.path, f"{s3.url}/model") == copy(f"{s3.url}/model", "back/no suffix") == ["copied"]
    assert copy(sample.path, f"{s3.url}/model") == ["already there"]
    assert {file.relative_to("back"): data for file, data in snapshot("back").items()} == {
        file.relative_to(sample.folder): data for file, data in snapshot(sample.folder).items()
    }
    with tk.open(f"{s3.url}/model") as source:
        assert_same({key: source[key].read() for key in TENSORS}, TENSORS)
    if sample.has_checksums:
        flip_bit(sample.largest, sample.largest.stat().st_size // 2)
        assert "damaged" in copy(sample.path, "bad/model", status=1)
        assert not os.path.exists("bad")


def test_a_tensorflow_run_is_copied_step_by_step_with_its_indexes_last(copy, monkeypatch):
    def save(step):
        tk.save(f"run/ckpt-{step}", {"w": np.full(3, step)}, format="tensorflow", state_file=True)

    save(1)
    copy("run", "copy")
    save(2)
    real, order = local.LocalFolder.replace, []
    monkeypatch.setattr(local.LocalFolder, "replace", lambda *each: order.append(each[2]) or real(*each))
    assert copy("run", "copy") == ["copied"]
    assert order == ["ckpt-2.data-00000-of-00001", "ckpt-2.index", "checkpoint"]
    assert copy("run", "one/model", "--step", 1) == ["copied"]
    assert [tk.load(path)["w"][0] for path in ("copy", "one/model")] == [2, 1]
    assert sorted(locate("one").names()) == ["model.data-00000-of-00001", "model.index"]


@needs_corpus
def test_the_corpus(copy):
    for number, case in enumerate(READABLE):
        if "tensors" in expected(case):
            target = f"{number}/{path_of(case).name}"
            assert copy(path_of(case), target) == ["copied"], case
            with tk.open(target) as source:
                assert_matches(source, expected(case)["tensors"])
