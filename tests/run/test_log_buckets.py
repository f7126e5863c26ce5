"""RunLog in a bucket. TensorBoard's own readers get a downloaded copy of the prefix."""

import itertools
import json
import logging
import random
import signal
import threading
import time

import numpy as np
import pytest
import torch
from proxy import at_random

import tensorkeep as tk
from tensorkeep.cli import main
from tensorkeep.run.log import uploads
from tensorkeep.run.log.event_file import read_events
from tensorkeep.storage import locate
from tests.run.test_log import (
    classic,
    curve,
    plugin,
    readers_without_tensorflow,  # noqa: F401
    run_python,
    steps,
    train,
)


def copy_of(place, folder):
    """Copies a prefix to a folder, behind tensorkeep's back."""
    store, keys = place.store(), place.keys()
    for key in keys:
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(store.get(key).bytes())
    return folder


@pytest.fixture
def download(s3, tmp_path):
    numbers = itertools.count()
    return lambda: copy_of(s3, tmp_path / f"copy-{next(numbers)}")


@pytest.fixture(autouse=True)
def no_upload_by_the_clock(monkeypatch):
    monkeypatch.setattr(uploads, "FLUSH_SECONDS", 3600)


def shown(folder):
    """All that the two readers show, except the times."""
    first, second = classic(folder), plugin(folder)
    kinds = {"scalars": first.Scalars, "histograms": first.Histograms, "images": first.Images}
    found = {
        (kind, tag): [repr(each).partition("step=")[2] for each in read(tag)]
        for kind, read in kinds.items()
        for tag in first.Tags()[kind]
    }
    for tag in second.Tags()["tensors"]:
        found[tag] = [(each.step, each.tensor_proto) for each in second.Tensors(tag)]
    return found | {"graph": second.Tags()["graph"] and second.Graph()}


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def refusing_uploads(request):
    return "403" if request.method == "PUT" else None


@pytest.mark.processes
@pytest.mark.parametrize("server", ["moto", "seaweedfs", "azurite"])
def test_every_kind_of_value_is_shown_as_from_a_disk(object_stores, use_bucket, server, tmp_path):
    bucket = use_bucket(object_stores(server).fresh())
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    for place in bucket.url, tmp_path / "disk":
        with tk.RunLog(place) as log:
            log.add_graph(torch.nn.Linear(4, 2), torch.zeros(1, 4))
            for step in range(3):
                log.add_summary({"loss": step, "note": "é", "weights": [1, step], "image": pixels}, step)
    found = shown(copy_of(bucket, tmp_path / "copy"))
    assert found == shown(tmp_path / "disk")
    assert found["graph"].node
    assert [len(found[tag]) for tag in ("loss", "note", "weights", "image")] == [3] * 4


def play(place, seed):
    """Restarts a trainer at random steps, with and without a resume, beside an evaluator."""
    rng, last = random.Random(seed), 0
    with tk.RunLog(place) as evaluator:
        for life in range(4):
            with tk.RunLog(place) as log:
                done = rng.randint(0, last)
                if rng.random() < 0.6:
                    log.after_restore(done)
                log.add_summary({"rate": life}, 0)
                for last in range(done + 1, done + rng.randint(2, 10)):
                    train(log, last, last, life)
                    if rng.random() < 0.3:
                        evaluator.add_summary({"accuracy": life}, last)
                    if rng.random() < 0.3:
                        log._record_save(last, life, 0.5, 1)
                    if rng.random() < 0.3:
                        log.flush()
            evaluator.flush()


@pytest.mark.parametrize("seed", range(4))
def test_restarts_purge_the_same_points_as_on_a_disk(s3, tmp_path, download, monkeypatch, seed):
    monkeypatch.setattr(uploads, "UPLOADS_PER_PART", 2)
    play(s3.url, seed)
    play(tmp_path / "disk", seed)
    assert shown(copy := download()) == shown(tmp_path / "disk")
    assert any(copy.glob("*.part-*"))


def test_the_parts_of_a_file_count_as_one_earlier_log(s3, download, monkeypatch):
    monkeypatch.setattr(uploads, "PART_BYTES", 1)  # No part has both tags.
    with tk.RunLog(s3.url) as log:
        train(log, 1, 9)
    with tk.RunLog(s3.url) as log:
        train(log, 6, 6, 1)
    assert steps(copy := download(), "loss") == [1, 2, 3, 4, 5, 6]
    assert steps(copy, "slow") == [4]


@pytest.mark.parametrize("ahead", [0, 1000])
def test_an_evaluator_outlives_a_resume_between_two_uploads(s3, download, monkeypatch, ahead):
    now = time.time_ns
    with tk.RunLog(s3.url) as evaluator, tk.RunLog(s3.url) as trainer:
        evaluator.add_summary({"accuracy": 0}, 2)
        evaluator.add_summary({"accuracy": 0}, 4)
        with monkeypatch.context() as patch:
            patch.setattr(time, "time_ns", lambda: now() + ahead * 10**9)
            trainer.after_restore(2)
            train(trainer, 3, 5)
        evaluator.add_summary({"accuracy": 1}, 4)
    stale = [(4, 0)] if ahead else []
    assert curve(download(), "accuracy") == [(2, 0), *stale, (4, 1)]


def test_a_run_and_its_log_share_a_prefix_and_their_options(s3, proxy, download, tmp_path, capsys):
    for life, (back_to, last) in enumerate([(None, 5), (None, 7), (2, 4)]):
        with (
            tk.RunLog(s3.url, storage_options=s3.options) as log,
            tk.CheckpointManager(log.directory, every_steps=2, listeners=[log]) as manager,
        ):
            state = {"w": np.zeros(2)}
            log.dump_eval({}, "dev", life, path=f"{s3.url}/early.json")
            for step in range(manager.resume(state, step=back_to) + 1, last + 1):
                log.add_summary({"loss": life}, step)
                manager.maybe_save(step, {"w": np.full(2, float(step))})
            manager.wait()
            # A save has uploaded all that led to it.
            assert steps(download(), "loss")[: last // 2 * 2] == list(range(1, last // 2 * 2 + 1))
    assert not proxy.requests  # The environment leads there, and the options do not.
    assert curve(copy := download(), "loss") == [(1, 0), (2, 0), (3, 2), (4, 2)]
    assert steps(copy, "checkpoint/size_bytes") == manager.steps == [2, 4]

    assert main(["ls", s3.url]) == 0
    assert main(["copy", s3.url, str(tmp_path / "copied")]) == 0
    assert "Only checkpoints are copied" in capsys.readouterr().err
    assert tk.CheckpointManager(tmp_path / "copied").steps == [2, 4]
    assert main(["prune", s3.url, "--keep-last", "1", "--yes"]) == 0
    assert manager.steps == [4]
    assert shown(download()) == shown(copy)


def test_dumps_need_no_right_to_delete(s3, proxy, download):
    proxy.spoil = lambda request: "403" if request.method in ("DELETE", "POST") else None
    with tk.RunLog(s3.url) as log:
        log.dump_eval({"a": 1}, "dev", 1)
        assert log.dump_eval({"a": 2}, "dev", 1) == f"{s3.url}/eval/dev-000001.json"
        assert log.dump_answer([3], "test", 1) == f"{s3.url}/answer/test-000001.json"
        for folder in f"{s3.url}/eval", "s3://ckpt":
            with pytest.raises(tk.UnsupportedError, match="it is a folder"):
                log.dump_eval({}, "dev", 1, path=folder)
    assert s3.keys() == ["answer/test-000001.json", "eval/dev-000001.json"]
    assert json.loads((download() / "eval/dev-000001.json").read_text()) == {"a": 2}
    with pytest.raises(NotADirectoryError):
        tk.RunLog(f"{s3.url}/eval/dev-000001.json")


def test_summaries_wait_for_no_request_even_during_an_upload(s3, proxy, download):
    held, release = threading.Event(), threading.Event()
    with tk.RunLog(s3.url) as log:
        train(log, 1, 1)
        proxy.forget()
        train(log, 2, 100)
        assert not proxy.requests
        proxy.spoil = lambda request: held.set() or (None if release.wait(60) else "403")
        saver = threading.Thread(target=log._record_save, args=(100, 64, 0.5, 1))
        saver.start()
        assert held.wait(60)
        train(log, 101, 200)
        release.set()
        saver.join()
    assert not proxy.faults
    assert steps(download(), "loss") == list(range(1, 201))


def test_an_idle_log_uploads_by_itself(s3, download, monkeypatch):
    monkeypatch.setattr(uploads, "FLUSH_SECONDS", 0.01)
    with tk.RunLog(s3.url) as log:
        for last in 2, 4:
            train(log, last - 1, last)
            wait_for(lambda last=last: len(steps(download(), "loss")) == last)
            wait_for(lambda: all(each.name != "tensorkeep-log" for each in threading.enumerate()))


def test_the_bytes_sent_grow_in_proportion(s3, proxy, download, monkeypatch):
    monkeypatch.setattr(uploads, "UPLOADS_PER_PART", 4)
    with tk.RunLog(s3.url) as log:
        log.after_restore(0)
        for step in range(1, 41):
            log.add_summary({"loss": 1}, step)
            log.flush()
            log.flush()
    sent = [int(each.headers["content-length"]) for each in proxy.requests if each.method == "PUT"]
    assert sent == sent[:4] * 10
    assert len(s3.keys()) == 10
    assert steps(download(), "loss") == list(range(1, 41))


def test_passing_faults_lose_and_double_nothing(s3, proxy, download, monkeypatch):
    monkeypatch.setattr(uploads, "UPLOADS_PER_PART", 3)
    proxy.spoil = at_random(0.25, seed=1)
    with tk.RunLog(s3.url) as log:
        for step in range(1, 21):
            train(log, step, step)
            log.flush()
    assert len(proxy.faults) > 5
    assert steps(download(), "loss") == list(range(1, 21))


def test_a_failed_upload_is_logged_raised_and_made_up_for(s3, proxy, download, monkeypatch, caplog):
    log = tk.RunLog(s3.url)
    proxy.spoil = refusing_uploads
    with pytest.raises(PermissionError, match="is denied"):
        train(log, 1, 1)
    proxy.spoil = lambda request: None
    train(log, 1, 2)
    proxy.spoil = refusing_uploads
    with monkeypatch.context() as patch:
        patch.setattr(uploads, "PART_BYTES", 1)  # The thread uploads at once.
        train(log, 3, 3)
        wait_for(lambda: any(each.levelno == logging.ERROR for each in caplog.records))
    for call in log.flush, lambda: train(log, 4, 4), log.close:
        with pytest.raises(PermissionError, match="is denied"):
            call()
    proxy.spoil = lambda request: None
    log.close()
    assert steps(download(), "loss") == [1, 2, 3]


def test_a_failed_request_that_lands_late_undoes_nothing(s3, proxy, download):
    with tk.RunLog(s3.url) as log:
        train(log, 1, 2)
        proxy.spoil = refusing_uploads
        with pytest.raises(PermissionError):
            log.flush()
        proxy.spoil = lambda request: None
        log.flush()
        (key,) = s3.keys()
        late = s3.store().get(key).bytes()
        train(log, 3, 3)
    s3.store().put(key, late)
    assert steps(download(), "loss") == [1, 2, 3]


def test_events_do_not_pile_up_without_limit(s3, proxy, download, monkeypatch):
    monkeypatch.setattr(uploads, "MOST_WAITING_BYTES", 1000)
    with tk.RunLog(s3.url) as log:
        train(log, 1, 1)
        proxy.spoil = refusing_uploads
        kept = [1]
        for step in range(2, 70):
            try:
                log.add_summary({"loss": 0}, step)
                kept.append(step)
            except PermissionError:
                pass
        proxy.spoil = lambda request: None
    assert 20 < len(kept) < 60
    assert steps(download(), "loss") == kept


def test_reading_goes_on_in_an_object_that_has_grown(s3):
    with tk.RunLog(s3.url) as log:
        for step in range(10):
            log.add_summary({"note": "a" * 10_000}, step)
        log.flush()
        events = read_events(locate(s3.url), *s3.keys())
        next(events)
        log.add_summary({"note": "b"}, 10)
        log.flush()
        assert [event.step for event in events] == list(range(11))


PROGRAM = """
import atexit, os, sys
import tensorkeep as tk
log = tk.RunLog(sys.argv[1])
for step in (1, 2, 3):
    log.add_summary({"loss": 0}, step)
    if step == 2:
        log.flush()
"""

FORK_AND_END = """
if not os.fork():
    try:
        log.add_summary({"loss": 0}, 9)
    except tk.UnsupportedError:
        log.close()
        sys.exit(7)
    sys.exit(0)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
atexit.register(log.add_summary, {"loss": 0}, 4)
"""


@pytest.mark.parametrize(
    ("ending", "status", "kept"),
    [("os.kill(os.getpid(), 9)", -signal.SIGKILL, 2), ("1 / 0", 1, 3), (FORK_AND_END, 0, 4)],
    ids=["kill", "error", "fork and exit"],
)
def test_a_program_that_never_closes_its_log(s3, download, ending, status, kept):
    result = run_python(PROGRAM + ending, s3.url)
    assert result.returncode == status, result.stderr
    assert steps(download(), "loss") == list(range(1, kept + 1))
