"""State that differs by rank, and what the ranks of a run decide together."""

import os
import random
import signal
import time
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, data_files, flip_bit, keys_of
from ranks import job, on_ranks, warned
from sharded_model import gathered, new_state, train

import tensorkeep as tk
from tensorkeep.cli import main


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


def own_state(rank, path, saves):
    random.seed(rank * saves)
    np.random.seed(rank * saves)
    torch.manual_seed(rank * saves)
    seen = {"count": rank + 10, "table": np.arange(rank + 1)} if saves else None
    state = {"rng": tk.RandomState(), "seen": tk.PerRank(seen), "w": np.full(2, saves)}
    if saves:
        tk.save(path, state, distributed=True)
        return draws(), seen
    with warned() as messages:
        status = tk.restore(path, state, distributed=True)
    assert state["w"].all()
    return draws(), state["seen"].obj, messages, sorted(status.missing), sorted(status.unused), str(status)


@pytest.mark.processes
def test_each_rank_gets_its_own_state_back(path):
    saved = on_ranks(3, own_state, path, True)
    for restored, expected in zip(on_ranks(3, own_state, path, False), saved, strict=True):
        assert_same(restored[:5], (*expected, [], [], []))
    assert tk.load(path)["seen"][2]["count"] == 12
    assert "seen/1/table" in keys_of(path)


@pytest.mark.processes
def test_fewer_ranks_report_what_is_left_out(path):
    saved = on_ranks(3, own_state, path, True)
    for restored, expected in zip(on_ranks(2, own_state, path, False), saved, strict=False):
        assert_same(restored[:2], expected)
        (message,), missing, unused, report = restored[2:]
        assert "3 ranks, and is restored by 2" in message
        assert "'seen': the value of rank 2 is not used" in message
        assert (missing, unused) == ([], ["rng/2", "seen/2"])
        assert "rank 2 is not used" in report


@pytest.mark.processes
@pytest.mark.parametrize("writers", [1, 2])
def test_new_ranks_never_share_a_random_stream(path, writers):
    saved = on_ranks(writers, own_state, path, True)
    restored = on_ranks(4, own_state, path, False)
    assert_same([each[:2] for each in restored[:writers]], saved)
    assert len({number for each in restored for number in each[0]}) == 4 * 3
    for _, seen, (message,), missing, unused, _ in restored[writers:]:
        assert (seen, missing, unused) == (None, ["rng", "seen"], [])
        assert "new streams are derived for ranks" in message
    assert [each[0] for each in on_ranks(4, own_state, path, False)] == [each[0] for each in restored]


def save_on_one_and_restore_locally(rank, path):
    torch.manual_seed(7)
    if rank == 0:
        tk.save(path, {"rng": tk.RandomState()})
    dist.barrier()
    with warned() as messages:
        tk.restore(path, {"rng": tk.RandomState()}, distributed=True)
    return torch.rand(1).item(), len(messages)


@pytest.mark.processes
def test_the_generators_of_a_local_save_go_to_one_rank(path):
    (first, warnings), (second, _) = on_ranks(2, save_on_one_and_restore_locally, path)
    assert first == torch.rand(1, generator=torch.Generator().manual_seed(7)).item() != second
    assert warnings == 1


def read_batches(rank, folder, last):
    samples = torch.arange(48)
    sampler = torch.utils.data.DistributedSampler(samples)
    data = tk.ResumableLoader(torch.utils.data.DataLoader(samples, batch_size=2, sampler=sampler))
    manager = tk.CheckpointManager(folder, distributed=True)
    with manager, warned() as messages:
        done = manager.resume({"data": data})
        batches = [(data.epoch, each.tolist()) for each in islice(data.forever(), last - done)]
        manager.save(last, {"data": data})
    return batches, messages


@pytest.mark.processes
def test_a_loader_goes_on_where_its_rank_was(tmp_path):
    unbroken = on_ranks(2, read_batches, tmp_path / "unbroken", 30)
    on_ranks(2, read_batches, tmp_path / "run", 16)
    assert on_ranks(2, read_batches, tmp_path / "run", 30) == [(each[16:], []) for each, _ in unbroken]


@pytest.mark.processes
def test_on_other_ranks_a_loader_keeps_its_epoch_and_passes_over_no_sample(path):
    def second_epoch(ranks):
        return [n for batches, _ in ranks for epoch, batch in batches if epoch == 1 for n in batch]

    before = second_epoch(on_ranks(2, read_batches, path, 16))
    ranks = on_ranks(3, read_batches, path, 16 + 7)
    after = second_epoch(ranks)
    assert (len(before), set(before + after)) == (16, set(range(48)))
    assert len(before + after) == 48 + 4
    for batches, (message,) in ranks:
        assert [epoch for epoch, _ in batches] == [1] * 6 + [2]
        assert "epoch 1" in message
        assert "4 samples come again" in message


def state_of(rank, step):
    return {"w": tk.Shard(np.full(3, step), [3 * rank], [3 * dist.get_world_size()]), "step": step}


def timed(rank, folder):
    now = [0.0]
    with tk.CheckpointManager(folder, every_seconds=10, distributed=True, clock=lambda: now[0]) as manager:
        saves = []
        for step in range(1, 11):
            now[0] += [1, 3][rank]
            saves += [step] * manager.maybe_save(step, state_of(rank, step))
    return saves, manager.steps


@pytest.mark.processes
def test_a_save_is_due_for_all_when_it_is_by_one_clock(path):
    assert on_ranks(2, timed, path, tcp=True) == [([4, 8], [4, 8])] * 2


def signalled(rank, folder, victim):
    heard = []
    signal.signal(signal.SIGTERM, lambda *_: heard.append(rank))
    try:
        with tk.CheckpointManager(folder, save_on_signals=[signal.SIGTERM], distributed=True) as manager:
            for step in range(1, 100):
                if (rank, step) == (victim, 7):
                    os.kill(os.getpid(), signal.SIGTERM)
                manager.maybe_save(step, state_of(rank, step))
    except SystemExit as ended:
        return step, ended.code, heard


@pytest.mark.processes
@pytest.mark.parametrize("victim", [0, 2])
def test_a_signal_to_one_rank_saves_and_ends_all(path, victim):
    for rank, ended in enumerate(on_ranks(3, signalled, path, victim, tcp=True)):
        assert ended == (7, 128 + signal.SIGTERM, [victim] * (rank == victim))
    assert tk.load(path)["w"].tolist() == [7] * 9


def save_steps(rank, folder, steps, **options):
    with tk.CheckpointManager(folder, distributed=True, **options) as manager:
        state = state_of(rank, -1)
        with warned() as messages:
            done = manager.resume(state)
        for step in steps:
            manager.save(step, state_of(rank, step))
    return done, state["step"], state["w"].local.tolist(), messages


@pytest.mark.processes
def test_damage_that_one_rank_finds_sends_all_back(path):
    on_ranks(2, save_steps, path, [1, 2, 3])
    manager = tk.CheckpointManager(path)
    flip_bit(data_files(manager.path(3))[-1])
    for *resumed, (message,) in on_ranks(2, save_steps, path, [3]):
        assert resumed == [2, 2, [2, 2, 2]]
        assert "Passing over step 3. On rank 1" in message
    assert tk.load(path)["w"].tolist() == [3] * 6
    for step in manager.steps:
        flip_bit(data_files(manager.path(step))[0])
    assert [type(each.error) for each in job(2, save_steps, path, [])] == [tk.CorruptError] * 2


def save_among_collectives(rank, folder):
    class Slow:
        def after_save(self, step, path):
            time.sleep(0.02 * rank)

    best = tk.Best("loss")
    log = tk.RunLog(folder / "log")
    options = {"every_steps": 5, "keep_last": 2, "keep_best": best, "listeners": [Slow(), log]}
    with tk.CheckpointManager(folder / "run", distributed=True, **options) as manager:
        state = state_of(rank, 0)
        manager.resume(state)
        for step in range(1, 61):
            total = torch.tensor([step])
            dist.all_reduce(total)
            assert total == 2 * step
            state["w"].local[:] = state["step"] = step
            manager.maybe_save(step, state, metrics={"loss": abs(step - 20)})
    log.close()
    return manager.steps


@pytest.mark.processes
def test_background_saves_stay_out_of_the_training_group(tmp_path):
    assert on_ranks(2, save_among_collectives, tmp_path, tcp=True) == [[20, 55, 60]] * 2
    for step in (20, 55, 60):
        with tk.open(tmp_path / "run", step=step) as source:
            assert source["w"].read().tolist() == [step] * 6
    assert len(list((tmp_path / "run").iterdir())) == 3
    assert len(list((tmp_path / "log").rglob("events*"))) == 1


def diverge(rank, folder):
    with warned() as messages, tk.CheckpointManager(folder, keep_last=1, distributed=True) as manager:
        for step in range(1, 8):
            state = {
                "w": tk.Shard(np.full(3, np.nan if rank and step > 4 else 1.0), [3 * rank], [6]),
                "own": tk.PerRank({"m": np.full(2, np.inf if rank and step > 2 else 0.0)}),
                "mask": tk.PerRank(np.full(2, -np.inf)),
                "targets": {8, 0} if rank else {0, 8},
                "nested": [frozenset([(1, frozenset([8, 0] if rank else [0, 8]))])],
            }
            manager.save(step, state)
    return manager.steps, [message.split(" turned")[0] for message in messages]


@pytest.mark.processes
def test_a_run_that_diverges_on_one_rank_keeps_its_last_good_steps_and_can_be_followed(path):
    assert on_ranks(2, diverge, path)[0] == ([2, 4, 7], ["'own/1/m'", "'w'"])
    assert [step for step, _ in tk.follow(path, timeout=0)] == [2, 4, 7]
    assert main(["prune", str(path), "--quick", "--yes", "--keep-last", "1"]) == 0
    assert tk.CheckpointManager(path).steps == [2, 4, 7]


def begin_from(rank, folder, start):
    state = {"w": state_of(rank, 0)["w"]}
    done = tk.CheckpointManager(folder, distributed=True).resume(state, init_from=start)
    return done, state["w"].local.tolist()


@pytest.mark.processes
def test_a_new_run_is_warm_started_on_every_rank(tmp_path):
    tk.save(tmp_path / "start.npz", {"w": np.arange(6)})
    begun = on_ranks(2, begin_from, tmp_path / "run", tmp_path / "start.npz")
    assert begun == [(0, [0, 1, 2]), (0, [3, 4, 5])]


def test_without_a_job_distributed_is_one_process(path, monkeypatch):
    tk.save(path, {"seen": tk.PerRank(3)}, distributed=True)
    state = {"seen": tk.PerRank(0)}
    tk.restore(path, state, distributed=True)
    assert state["seen"].obj == 3
    with pytest.raises(TypeError, match="process group"):
        tk.save(path, state, distributed="yes")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(tk.UnsupportedError, match="init_process_group"):
        tk.save(path, state, distributed=True)


def train_in_a_bucket(rank, url, folder, killed_at):
    os.chdir(folder)
    state = new_state("fsdp") | {"rng": tk.RandomState()}
    torch.manual_seed(rank)
    with tk.CheckpointManager(url, every_steps=2, keep_last=1, distributed=True) as manager:
        done = manager.resume(state)
        for step in range(done + 1, 9):
            train(state, 1)
            manager.maybe_save(step, state)
            if step == killed_at:  # with a save in flight
                os.kill(os.getpid(), signal.SIGKILL)
    return done, gathered(state), manager.steps


@pytest.mark.processes
def test_two_ranks_resume_from_a_bucket(s3, tmp_path):
    unbroken = on_ranks(2, train_in_a_bucket, f"{s3.url}/unbroken", tmp_path, None)
    assert [each.status for each in job(2, train_in_a_bucket, f"{s3.url}/run", tmp_path, 6)] == [-9, -9]
    done, values, steps = on_ranks(2, train_in_a_bucket, f"{s3.url}/run", tmp_path, None)[1]
    assert (done in (4, 6), steps, list(tmp_path.iterdir())) == (True, [8], [])
    assert_same(values, unbroken[1][1])
