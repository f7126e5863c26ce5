"""RunLog, read back by TensorBoard's own readers."""

import errno
import gzip
import io
import json
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
import types
from importlib.util import find_spec

import ml_dtypes
import numpy as np
import pytest
import torch

from tensorkeep.errors import UnsupportedError
from tensorkeep.run.log import RunLog

pytest.importorskip("tensorboard", reason="the events are checked with TensorBoard's readers")

from PIL import Image
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.compat.proto import summary_pb2
from tensorboard.util import tensor_util


@pytest.fixture(autouse=True)
def readers_without_tensorflow(monkeypatch):
    """TensorBoard's own switch, which spares these tests the import."""
    monkeypatch.setitem(sys.modules, "tensorboard.compat.notf", types.ModuleType("notf"))


def classic(folder):
    return event_accumulator.EventAccumulator(
        str(folder), event_accumulator.STORE_EVERYTHING_SIZE_GUIDANCE
    ).Reload()


def plugin(folder):
    return plugin_event_accumulator.EventAccumulator(str(folder), {"tensors": 0}).Reload()


def curve(folder, tag):
    """The steps and values of a scalar, on which both readers must agree."""
    points = [(each.step, each.value) for each in classic(folder).Scalars(tag)]
    reader = plugin(folder)
    assert points == [
        (each.step, tensor_util.make_ndarray(each.tensor_proto)) for each in reader.Tensors(tag)
    ]
    assert reader.SummaryMetadata(tag).data_class == summary_pb2.DATA_CLASS_SCALAR
    return points


def steps(folder, tag):
    return [step for step, _ in curve(folder, tag)]


def train(log, first, last, value=0):
    for step in range(first, last + 1):
        log.add_summary({"loss": value}, step)
        if step % 4 == 0:
            log.add_summary({"slow": value}, step)


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def strict_json(path):
    return json.loads(path.read_bytes().decode("utf-8"), parse_constant=pytest.fail)


@pytest.fixture
def log(tmp_path):
    with RunLog(tmp_path) as log:
        yield log


def test_scalars_and_text_come_back(log, tmp_path):
    twos = {
        "int": 2,
        "numpy": np.float16(2),
        "bfloat16": np.asarray(2, ml_dtypes.bfloat16),
        "torch": torch.tensor(2, dtype=torch.bfloat16, requires_grad=True),
    }
    log.add_summaries([{"a": {"b": twos}}, {"note": "héllo \udc80", "zero": 0, "huge": 1e300}], np.int64(3))
    for name in twos:
        assert curve(tmp_path, f"a/b/{name}") == [(3, 2)]
    assert curve(tmp_path, "zero") == [(3, 0)]
    assert curve(tmp_path, "huge") == [(3, np.inf)]
    for reader in classic(tmp_path), plugin(tmp_path):
        assert (
            tensor_util.make_ndarray(reader.Tensors("note")[0].tensor_proto).item().decode()
            == "héllo \\udc80"
        )
        assert list(reader.PluginTagToContent("text")) == ["note"]


@pytest.mark.parametrize(
    ("values", "count"),
    [
        (torch.arange(100.0, requires_grad=True).bfloat16(), 100),
        ([1, 2.5, torch.tensor(3.0, requires_grad=True)], 3),
        ([np.nan, np.inf, -np.inf, 1, 2], 2),
        ([np.nan], 0),
        ([], 0),
        (np.zeros((0, 4), np.uint8), 0),
        (np.full(7, 1e20), 7),
        (np.array([1, np.nextafter(1, 2)]), 2),
        (np.array([-1.7e308, 1.7e308]), 2),
        (np.array([True, False]), 2),
        (np.zeros((4, 4, 3), np.float32), 48),
    ],
)
def test_histograms_count_the_finite_values(log, tmp_path, values, count):
    log.add_summary({"weights": values}, 1)
    histogram = classic(tmp_path).Histograms("weights")[0].histogram_value
    assert histogram.num == sum(histogram.bucket) == count
    buckets = tensor_util.make_ndarray(plugin(tmp_path).Tensors("weights")[0].tensor_proto)
    assert np.isfinite(buckets).all()
    assert buckets[:, 2].sum() == count


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 1), (5, 7, 3), (5, 7, 4)])
def test_images_keep_their_pixels(log, tmp_path, shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    images = {
        "numpy": np.asfortranarray(pixels),
        "torch": torch.tensor(pixels),
        "pil": Image.fromarray(pixels.squeeze()),
    }
    log.add_summary(images, 1)
    for tag in images:
        (image,) = classic(tmp_path).Images(tag)
        assert (image.height, image.width) == (5, 7)
        assert np.array_equal(Image.open(io.BytesIO(image.encoded_image_string)), pixels.squeeze())
    assert plugin(tmp_path).PluginTagToContent("images").keys() == images.keys()


@pytest.mark.parametrize(
    "bad",
    [None, b"x", 1j, ["1"], [[1], [1, 2]], np.array(["a"]), 10**400, torch.ones(2, device="meta")],
    ids=lambda bad: type(bad).__name__,
)
def test_a_refused_value_is_named_and_nothing_is_written(log, tmp_path, bad):
    with pytest.raises(UnsupportedError, match="'a/bad'"):
        log.add_summaries([{"fine": 1}, {"a": {"bad": bad}}], 1)
    assert os.listdir(tmp_path) == []


def test_misuse_is_explained(log):
    with pytest.raises(ValueError, match="Two values have the tag 'a/b'"):
        log.add_summary({"a/b": 1, "a": {"b": 2}}, 1)
    with pytest.raises(TypeError, match="call add_summary"):
        log.add_summaries({"a": 1}, 1)
    with pytest.raises(ValueError, match="step must be at least 0"):
        log.add_summary({"a": 1}, -1)
    with pytest.raises(UnsupportedError, match=r"torch module or a tf\.function"):
        log.add_graph(print, 1)
    log.close()
    log.close()
    with pytest.raises(ValueError, match="is closed"):
        log.add_summary({"a": 1}, 1)


@pytest.mark.processes
def test_a_kill_loses_nothing_and_no_framework_is_imported(tmp_path):
    code = """
import os, random, sys, numpy
from tensorkeep.run.log import RunLog
state = random.getstate(), numpy.random.get_state()[1].tolist()
log = RunLog(sys.argv[1])
log.add_summary({"loss": 1, "text": "a", "weights": [1, 2], "image": numpy.ones((2, 2), "uint8")}, 1)
log.dump_eval({}, "dev", 1)
assert not {"tensorflow", "tensorboard", "torch"} & sys.modules.keys()
assert state == (random.getstate(), numpy.random.get_state()[1].tolist())
os.kill(os.getpid(), 9)
"""
    result = run_python(code, tmp_path)
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert curve(tmp_path, "loss") == [(1, 1)]


def test_flush_syncs_the_file_and_its_folder_and_keeps_it_open(log, tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    log.flush()
    train(log, 1, 1)
    log.flush()
    train(log, 2, 2)
    (file,) = tmp_path.iterdir()
    assert synced == [file.stat().st_ino, tmp_path.stat().st_ino]
    assert steps(tmp_path, "loss") == [1, 2]


def test_files_sort_in_order_even_when_the_clock_goes_back(tmp_path, monkeypatch):
    (tmp_path / "events.out.tfevents.1700000000.host.1.0").touch()
    for step in range(5):
        monkeypatch.setattr(time, "time_ns", lambda step=step: 1700000000 * 10**9 - step)
        with RunLog(tmp_path) as log:
            log.add_summary({"loss": 0}, step)
    assert steps(tmp_path, "loss") == [0, 1, 2, 3, 4]
    assert min(os.listdir(tmp_path)).endswith("host.1.0")


def test_logging_goes_on_after_a_full_disk(log, tmp_path, monkeypatch):
    def write_a_little(descriptor, buffers):
        os.write(descriptor, buffers[0][:15])
        raise OSError(errno.ENOSPC, "No space left")

    train(log, 1, 1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "writev", write_a_little)
        with pytest.raises(OSError, match="No space"):
            train(log, 2, 2)
    train(log, 3, 3)
    with RunLog(tmp_path) as later:
        train(later, 4, 4)
    assert steps(tmp_path, "loss") == [1, 3, 4]


@pytest.mark.parametrize("listens", [True, False])
def test_a_resume_leaves_no_doubled_steps(tmp_path, listens):
    for attempt, (done, last) in enumerate([(0, 13), (4, 12), (6, 7)]):
        with RunLog(tmp_path) as log:
            if listens:
                log.after_restore(done)
            log.add_summary({"settings": "text", "rate": attempt}, 0)
            train(log, done + 1, last, attempt)
    assert curve(tmp_path, "loss") == [(1, 0), (2, 0), (3, 0), (4, 0), (5, 1), (6, 1), (7, 2)]
    assert curve(tmp_path, "slow") == [(4, 0)]
    assert curve(tmp_path, "rate") == [(0, 2)]
    assert len(plugin(tmp_path).Tensors("settings")) == 1  # the classic reader never purges text


@pytest.mark.parametrize("listens", [True, False])
def test_evaluating_the_resumed_step_again_replaces_only_that_point(tmp_path, listens):
    with RunLog(tmp_path) as log:
        train(log, 1, 9)
    with RunLog(tmp_path) as log:
        if listens:
            log.after_restore(4)
        log.add_summary({"slow": 1, "fresh": 1}, 4)
        train(log, 5, 5, 1)
    assert steps(tmp_path, "loss") == [1, 2, 3, 4, 5]
    assert curve(tmp_path, "slow") == curve(tmp_path, "fresh") == [(4, 1)]


def test_one_log_can_roll_back_under_live_readers(log, tmp_path):
    train(log, 1, 6)
    first, second = classic(tmp_path), plugin(tmp_path)
    log.after_restore(2)
    train(log, 3, 3)
    for points in first.Reload().Scalars("loss"), second.Reload().Tensors("loss"):
        assert [each.step for each in points] == [1, 2, 3]


def test_an_evaluator_spares_the_trainers_curve(log, tmp_path):
    train(log, 1, 9)
    for attempt in range(2):
        with RunLog(tmp_path) as evaluator:
            evaluator.add_summary({"accuracy": attempt}, 2)
            evaluator.add_summary({"slow": attempt}, 8)
    train(log, 10, 11)
    assert steps(tmp_path, "loss") == list(range(1, 12))
    assert curve(tmp_path, "accuracy") == [(2, 1)]


def test_an_evaluator_outlives_the_trainers_resume(tmp_path):
    with RunLog(tmp_path) as evaluator, RunLog(tmp_path) as trainer:
        evaluator.add_summary({"accuracy": 0}, 2)
        evaluator.add_summary({"accuracy": 0}, 4)
        trainer.after_restore(2)
        train(trainer, 3, 5)
        evaluator.add_summary({"accuracy": 1}, 4)
    assert curve(tmp_path, "accuracy") == [(2, 0), (4, 1)]
    assert steps(tmp_path, "loss") == [3, 4, 5]


def test_late_saves_from_another_thread_purge_nothing(log, tmp_path):
    log.after_restore(0)
    train(log, 1, 50)
    saver = threading.Thread(target=lambda: [log._record_save(step, 64, 0.5, 2) for step in range(1, 41)])
    saver.start()
    train(log, 51, 100)
    saver.join()
    log.close()
    log._record_save(40, 128, 0.25, 4)
    assert steps(tmp_path, "loss") == list(range(1, 101))
    assert curve(tmp_path, "checkpoint/size_bytes") == [*((step, 64) for step in range(1, 40)), (40, 128)]
    assert curve(tmp_path, "checkpoint/stall_seconds")[-1] == (40, 0.25)
    assert curve(tmp_path, "checkpoint/duration_seconds")[-1] == (40, 4)


class Restless(torch.nn.Module):
    """Changes whatever it can, even in evaluation mode."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, scale=1):
        self.calls += 1
        return {"y": self.layers(x) * scale + torch.rand(4) + random.random() + np.random.rand()}


def random_states():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("example", [torch.ones(2, 3), (torch.ones(2, 3), 2), {"x": torch.ones(2, 3)}])
def test_a_torch_graph_is_connected_and_disturbs_nothing(log, tmp_path, example):
    model = Restless()
    model.layers[2].eval()
    pending = model(torch.ones(2, 3))["y"].sum()
    modes, states = [each.training for each in model.modules()], random_states()
    log.add_graph(model, example)
    with pytest.raises(RuntimeError, match="shapes"):
        log.add_graph(model, torch.ones(2, 5))
    assert [each.training for each in model.modules()] == modes
    assert random_states() == states
    assert model.calls == model.layers[1].num_batches_tracked == 1
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    pending.backward()

    for reader in classic(tmp_path), plugin(tmp_path):
        nodes = {node.name: node for node in reader.Graph().node}
        assert len(nodes) == len(reader.Graph().node)
        upstream = ["output"]
        for name in upstream:
            upstream += [source.split(":")[0] for source in nodes[name].input]
        assert {"input", "Restless/layers/0/weight", "Restless/layers/1/running_mean"} <= set(upstream)
        assert [each.size for each in nodes["output"].attr["_output_shapes"].list.shape[0].dim] == [2, 4]


def test_a_lazy_module_is_not_initialized_by_its_graph(log):
    with pytest.raises(UnsupportedError, match="lazy layer"):
        log.add_graph(torch.nn.LazyLinear(2), torch.ones(3))


@pytest.mark.processes
@pytest.mark.skipif(find_spec("tensorflow") is None, reason="TensorFlow is not installed")
def test_tensorflow_functions_and_tensors(tmp_path):
    code = """
import sys, tensorflow as tf
from tensorkeep.run.log import RunLog
with RunLog(sys.argv[1]) as log:
    log.add_graph(tf.function(lambda a, b: tf.matmul(a, b)), (tf.ones((2, 2)), tf.ones((2, 2))))
    log.add_summary({"loss": tf.constant(2, tf.bfloat16), "rate": tf.Variable(0.5), "w": tf.ones(3)}, 1)
    log.dump_eval([tf.constant([0.126]), tf.constant(["a"])], "dev", 1)
(path,) = tf.io.gfile.glob(sys.argv[1] + "/events*")
assert len(list(tf.compat.v1.train.summary_iterator(path))) == 3
"""
    result = run_python(code, tmp_path)
    assert result.returncode == 0, result.stderr
    assert "MatMul" in {node.op for node in classic(tmp_path).Graph().node}
    assert curve(tmp_path, "loss") + curve(tmp_path, "rate") == [(1, 2), (1, 0.5)]
    assert classic(tmp_path).Histograms("w")[0].histogram_value.num == 3
    assert strict_json(tmp_path / "eval/dev-000001.json") == [[float(np.float32(0.126))], ["a"]]


def test_eval_cuts_floats_at_any_depth(log, tmp_path):
    values = {
        "deep": [
            {"a": (0.012345, 12345.0)},
            np.float32([[0.126]]),
            torch.tensor(1.26, requires_grad=True).bfloat16(),
        ],
        "exact": [123456789012345678901, True, np.bool_(False), np.int64(12345), torch.tensor([12345])],
        "odd": [np.nan, np.array([np.inf]), sys.float_info.max, "é\udc80", b"a\xff"],
        "keys": {1: 0, 0.125: 0, None: 0, (1, 2): 0, b"k": 0, np.int8(7): 0},
    }
    path = log.dump_eval(values, "dev", 12, precision=2)
    assert path == tmp_path / "eval" / "dev-000012.json"
    assert strict_json(path) == {
        "deep": [{"a": [0.012, 12000]}, [[0.13]], 1.3],
        "exact": [123456789012345678901, True, False, 12345, [12345]],
        "odd": [None, [None], sys.float_info.max, "é\udc80", "a\\xff"],
        "keys": dict.fromkeys(["1", "0.125", "null", "[1, 2]", "k", "7"], 0),
    }
    assert "true, false" in path.read_text("utf-8")
    assert strict_json(log.dump_eval(0.123456, "dev", 12, precision=4)) == 0.1235
    assert strict_json(log.dump_eval(77.345, "dev", 12)) == 77.345


def test_pickles_and_answers_keep_full_precision(log, tmp_path):
    values = {"score": 0.123456789}
    path = log.dump_eval(values, "dev", 1, pickle=True)
    assert path == tmp_path / "eval" / "dev-000001.pklz"
    assert pickle.loads(gzip.decompress(path.read_bytes())) == values
    assert log.dump_answer(values, "test", 1) == tmp_path / "answer" / "test-000001.json"
    elsewhere = tmp_path / "new" / "mine.json"
    assert log.dump_answer(values, "test", 1, path=str(elsewhere)) == elsewhere
    assert strict_json(elsewhere) == values
    assert sorted(os.listdir(tmp_path)) == ["answer", "eval", "new"]


CYCLE = []
CYCLE.append(CYCLE)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"step": -1}, ValueError, "step must be at least 0"),
        ({"step": 1.0}, TypeError, "step must be an integer"),
        ({"step": True}, TypeError, "step must be an integer"),
        ({"data_type": "a/b"}, ValueError, "path separator"),
        ({"precision": 0}, ValueError, "precision must be at least 1"),
        ({"values": {"a": [1j]}}, UnsupportedError, r"values\['a'\]\[0\] as JSON: it is a complex"),
        ({"values": {1: 0, "1": 0}}, UnsupportedError, "two keys become '1'"),
        ({"values": np.timedelta64(1, "s")}, UnsupportedError, "its dtype is timedelta64"),
        ({"values": CYCLE}, UnsupportedError, "holds itself"),
        ({"values": threading.Lock(), "pickle": True}, UnsupportedError, "Cannot pickle"),
    ],
)
def test_bad_input_leaves_the_earlier_dump_whole(log, change, error, cause):
    path = log.dump_eval([1], "dev", 1)
    with pytest.raises(error, match=cause):
        log.dump_eval(**{"values": [2], "data_type": "dev", "step": 1, **change})
    assert strict_json(path) == [1]
    assert os.listdir(path.parent) == [path.name]
