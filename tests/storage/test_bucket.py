"""The library and the command with URLs: every call, bad input, large runs, and what requests are made."""

import json
import os
import pickle
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import servers
from helpers import assert_same
from proxy import Proxy

import tensorkeep as tk
from tensorkeep.cli import main
from tensorkeep.storage import locate
from tensorkeep.storage.bucket import client, download, upload


@pytest.fixture(autouse=True)
def _nothing_is_written_here(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("here"))
    yield
    assert not os.listdir(folder)


def state_of(step):
    return {"w": np.arange(3000.0) + step, "step": step}


def test_every_call_takes_storage_options_over_the_environment(s3, proxy):
    proxy.spoil = lambda request: "403"  # which is where the environment points
    given, one, run = {"storage_options": s3.options}, f"{s3.url}/one", f"{s3.url}/run"
    tk.save(one, state_of(1), **given)
    tk.verify(one, **given)
    assert_same(tk.load(one, state_of(0), **given), state_of(1))
    for fill in (tk.restore, tk.warm_start):
        fill(one, state := state_of(0), **given)
        assert_same(state["w"], state_of(1)["w"])

    class Listener:
        def after_save(self, step, path):
            assert tk.load(path)["step"] == step

    with tk.CheckpointManager(run, keep_last=2, listeners=[Listener()], **given) as manager:
        manager.resume(state := state_of(0), init_from=one)
        assert state["w"][0] == 1
        for step in (1, 2, 4):
            manager.save(step, state_of(step))
    assert [(step, source["w"][0]) for step, source in tk.follow(run, timeout=0, **given)] == [(2, 2), (4, 4)]
    tk.report_metrics(run, 2, {"loss": 1}, **given)
    tk.verify(run, **given)
    assert tk.open(run, step=2, **given)["step"].read() == 2
    assert tk.average([manager.path(2), run], **given)["w"][0] == 3
    path = tk.Checkpoint(n=5).save(f"{s3.url}/ckpt", **given)
    (restored := tk.Checkpoint(n=0)).restore(path).assert_consumed()
    assert (path, restored.n) == (f"{s3.url}/ckpt-1", 5)
    for format in ("safetensors", "huggingface", "tensorflow", "torch", "npz"):
        tk.save(path := f"{s3.url}/{format}/model", tk.open(one, **given).keep("w"), format=format, **given)
        assert_same(tk.load(path, **given)["w"], state_of(1)["w"])
    tk.verify(f"{s3.url}/tensorflow", **given)
    assert not proxy.requests
    assert servers.SECRET.encode() not in pickle.dumps(manager.path(2))


def test_every_command(s3, capsys, tmp_path):
    def run(line, status=0):
        assert main([*line.replace("@", s3.url).split(), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    with tk.CheckpointManager(f"{s3.url}/run") as manager:
        for step in (1, 2, 4):
            manager.save(step, state_of(step))
    assert [each["state"] for each in run("ls @/run")] == ["complete"] * 3
    assert run("show @/run --step 2 --key step")["value"] == 2
    assert run("verify @/run")["ok"]
    run("average @/run --last 2 -o @/mean")
    run("convert @/mean @/mean.safetensors --keep w")
    run(f"convert @/mean.safetensors {tmp_path}/mean.npz")
    assert_same(np.load(tmp_path / "mean.npz")["w"], state_of(3)["w"])
    run("diff @/mean @/run", status=1)
    run("prune @/run --keep-last 1 --yes")
    assert manager.steps == [4]


def test_a_saver_gets_a_local_folder(s3):
    class Table:
        text = ""

    tk.register_saver(
        "tables",
        lambda each: isinstance(each, Table),
        lambda objects, folder: (folder / "t").write_text("rows"),
        lambda objects, folder, source: setattr(objects["t"], "text", (folder / "t").read_text()),
    )
    tk.save(s3.url, {"t": Table()})
    tk.restore(s3.url, state := {"t": Table()})
    assert state["t"].text == "rows"


def test_a_run_log_may_stay_on_a_disk(s3, tmp_path):
    with tk.RunLog(tmp_path) as log, tk.CheckpointManager(s3.url, listeners=[log]) as manager:
        log.dump_eval({"a": 1}, "dev", 1, path=f"{s3.url}/a.json")
        manager.resume(state_of(0))
        manager.save(1, state_of(1))
    assert manager.steps == [1]


def test_a_url_never_becomes_a_local_folder(s3):
    for step, path in enumerate((Path(s3.url), f"{s3.url}//", s3.url.replace("s3", "S3"), s3.url.encode())):
        tk.save(path, state_of(step))
        assert tk.load(s3.url)["step"] == step
    for path in (os.path.abspath(s3.url), f"runs/{s3.url}", f" {s3.url}", Path("s3a://ckpt/a"), "s3:"):
        for call in (tk.CheckpointManager, tk.RunLog, lambda path: tk.save(path, state_of(1))):
            with pytest.raises(ValueError, match="looks like a URL"):
                call(path)


FIRST_CALLS = (
    lambda url, **options: tk.CheckpointManager(url, **options),
    lambda url, **options: tk.save(url, state_of(1), **options),
    lambda url, **options: tk.save(f"{url}/a.safetensors", {"w": np.zeros(1)}, **options),
    lambda url, **options: tk.load(url, **options),
    lambda url, **options: tk.follow(url, timeout=0, **options),
    lambda url, **options: tk.RunLog(url, **options),
)


def assert_refused(url, kind, message, **options):
    for call in FIRST_CALLS:
        with pytest.raises(kind, match=message) as caught:
            call(url, storage_options=options)
        assert not isinstance(caught.value, FileNotFoundError | tk.CorruptError)
        assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("server", ["moto", "seaweedfs", "azurite"])
@pytest.mark.processes
def test_a_missing_bucket_is_no_new_run(object_stores, use_bucket, server):
    url = use_bucket(object_stores(server)).url.replace("ckpt", "absent")
    for path in (url, f"{url}/run"):
        assert_refused(path, tk.CheckpointError, "the bucket 'absent' does not exist")


@pytest.mark.parametrize("server", ["seaweedfs", "azurite"])
@pytest.mark.processes
def test_wrong_keys(object_stores, use_bucket, server):
    place = use_bucket(object_stores(server).fresh())
    wrong = {"account_key" if place.is_azure else "secret_access_key": "hunter2hunter2hunter2AAA"}
    assert_refused(place.url, PermissionError, "is denied.*403", **place.options | wrong)


def test_bad_places(s3, proxy, monkeypatch):
    monkeypatch.setattr(client, "FIRST_CONTACT_SECONDS", 0.05)
    dead = f"http://127.0.0.1:{servers.free_port()}"
    assert_refused(s3.url, ConnectionError, f"{dead} cannot be reached", endpoint=dead)
    assert_refused(s3.url, ValueError, "endpoint .* not of the form", endpoint="http://me:hunter2@127.0.0.1")
    assert_refused(s3.url, ValueError, "unknown name.*secrte", secrte="hunter2")
    assert_refused("ftp://me:hunter2@127.0.0.1/a", tk.UnsupportedError, "ftp:// URLs are not supported")
    for url in ("s3:///a", "s3://me:hunter2@ckpt/a", "s3://ckpt/a?X-Amz-Signature=hunter2"):
        assert_refused(url, ValueError, "s3://bucket/path")
    assert_refused("s3://ckpt/a/../b", ValueError, r"'\.\.'")
    assert_refused(s3.url, ConnectionError, "provider fails", credential_provider=lambda: {}["hunter2"])
    proxy.spoil = lambda request: "403"
    assert_refused(s3.url, PermissionError, "denied.*403.*credentials")
    monkeypatch.setattr(client, "_CLIENTS", [])
    monkeypatch.setattr(client, "find_spec", lambda name: None)
    assert_refused(s3.url, tk.UnsupportedError, r"tensorkeep\[cloud\]")


def test_keys_that_may_only_read_fail_before_a_save_is_due(s3, proxy):
    proxy.spoil = lambda request: "403" if request.method == "PUT" else None
    with pytest.raises(PermissionError, match="denied"):
        tk.CheckpointManager(s3.url, every_steps=1000).maybe_save(1, state_of(1))


def test_keys_that_may_not_delete_take_new_checkpoints(s3, proxy):
    proxy.spoil = lambda request: "403" if request.method == "DELETE" else None
    with tk.CheckpointManager(s3.url) as manager:
        for step in (1, 2):
            manager.save(step, state_of(step))
    manager = tk.CheckpointManager(s3.url, keep_last=1, background=False)
    with pytest.warns(UserWarning, match="cannot be deleted.*denied"):
        manager.save(manager.resume(state_of(0)) + 1, state_of(3))
    assert manager.steps == [1, 2, 3]
    tk.verify(s3.url)


def test_gs_urls_reach_their_endpoint(s3, proxy):
    """No more than that can be tested without Google's own server."""
    proxy.spoil = lambda request: "403"
    options = {
        "endpoint": proxy.place.endpoint,
        "credential_provider": lambda: {"token": "t", "expires_at": None},
    }
    assert_refused("gs://ckpt/run", PermissionError, "denied", **options)
    assert {request.headers["authorization"] for request in proxy.requests} == {"Bearer t"}


@pytest.mark.processes
def test_listing_and_retention_past_a_thousand_objects(object_stores, use_bucket, tmp_path):
    object_stores("moto")  # or skip
    tk.save(tmp_path, state_of(0))
    files = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    keys = [f"step-{step:08}/manifest.json" for step in range(1005)]
    keys += [f"step-{step:08}/{name}" for step in (0, 1004) for name in files]
    # A server of its own, since each of moto's listings goes through the whole bucket.
    with servers.moto() as place, Proxy(place) as proxy, ThreadPoolExecutor(2) as pool:
        url, store = use_bucket(proxy.place).url, place.store()
        list(pool.map(lambda key: store.put(key, files[key.split("/")[1]]), keys))
        store.put("step-00001003/0123456789abcdef-0-0.safetensors", b"of a killed save")
        store.put("step-00001003/0123456789abcdef.pending", b"of a killed save")
        store.put(f"step-00001003/{next(name for name in files if 'index' in name)}", b"")
        with tk.CheckpointManager(url, keep_last=1004) as manager:
            assert manager.resume(state_of(1)) == 1004
            manager.save(1005, state_of(1005))
        assert len(proxy.requests) < 150
        assert manager.steps == [*range(2, 1006)]
        assert len(left := place.keys()) == 1004 + 2 + 2 + 1
        assert left[0] == "step-00000002/manifest.json"


def test_twenty_thousand_tensors_take_few_requests(s3, proxy):
    rng = np.random.default_rng(0)
    state = {f"t{n}": row for n, row in enumerate(rng.random((20_000, 16)))}
    for path in (f"{s3.url}/ours", f"{s3.url}/a.safetensors", f"{s3.url}/a.npz"):
        proxy.forget()
        tk.save(path, state)
        assert len(proxy.requests) < 30
        proxy.forget()
        tk.restore(path, blank := {name: np.zeros(16) for name in state})
        assert len(proxy.requests) < 60
        assert np.array_equal([*blank.values()], [*state.values()])


@pytest.mark.parametrize("format", ["tensorkeep", "safetensors", "huggingface", "tensorflow", "torch", "npz"])
def test_only_what_is_needed_is_fetched(s3, proxy, format):
    state = {name: np.full(1 << 18, ord(name), np.int64) for name in "abc"}
    tk.save(f"{s3.url}/model", state, format=format, storage_options=s3.options)
    with tk.open(f"{s3.url}/model") as source:
        assert_same(source["b"].read(), state["b"])
    assert 2 << 20 <= sum(proxy.reply_sizes) < 5 << 19


def test_blocks_stay_within_their_bound(s3, monkeypatch):
    for name, size in {"BLOCK_BYTES": 1 << 16, "_AHEAD_BYTES": 4 << 16, "_HELD_BYTES": 6 << 16}.items():
        monkeypatch.setattr(download, name, size)
    rng = random.Random(0)
    locate(s3.url).write("f", data := rng.randbytes(40 << 16))
    files, held = [locate(s3.url).open("f") for _ in range(3)], []
    for file in files:
        file.expect([(0, len(data))])
    for _ in range(25):
        start = rng.randrange(len(data) - 9)
        assert rng.choice(files).read(start, 9) == data[start : start + 9]
        held.append(sum(block.stop - block.start for block, file in download._HELD.items() if file in files))
    assert 4 << 16 <= max(held) <= 6 << 16


def test_an_upload_copies_no_tensor(s3):
    state = {"w": np.ones(12 << 20, np.uint8)}
    tk.save(s3.url, {"warm": 1})
    tracemalloc.start()
    tk.save(s3.url, state)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 << 20


def test_the_part_size_follows_the_objects_size():
    for size in (1, 48 << 30, 79 << 30, 1 << 40, 5 << 40):
        assert 5 << 20 <= upload.part_size(size) <= 5 << 30
        assert size <= 10_000 * upload.part_size(size)
    assert upload.part_size(64 << 30) == 8 << 20


@pytest.mark.parametrize("seconds", [30, 2.5, "30", "30s"])
def test_a_timeout_may_be_a_number_of_seconds(s3, seconds):
    tk.save(s3.url, state_of(1), storage_options={"timeout": seconds, "connect_timeout": seconds})
    assert tk.load(s3.url)["w"][0] == 1
