"""Tensors that are split over real processes come back on any number of them."""

import json

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, data_files, keys_of
from ranks import on_ranks, warned
from sharded_model import Net, can_run, fsdp, gathered, mesh_of, new_state, train, whole
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import tensorkeep as tk

pytestmark = pytest.mark.processes


def train_and_save(rank, scheme, path):
    state = new_state(scheme)
    train(state, 3)
    if can_run(state["model"]):
        with torch.no_grad():  # after which FSDP2's root has gathered parameters
            state["model"](torch.tensor([1]))
    tk.save(path, state, distributed=True)
    return gathered(state)


def restore_and_train(rank, scheme, path):
    state = new_state(scheme, seed=1)
    tk.restore(path, state, distributed=True).assert_consumed()
    restored = gathered(state)
    train(state, 1)
    return restored


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (("fsdp", 2), [("fsdp", 3), ("fsdp", 1), ("ddp", 2)]),
        (("fsdp", 3), [("fsdp", 2), ("fsdp and tp", 4)]),
        (("fsdp and tp", 4), [("fsdp", 3), ("hsdp", 4)]),
        (("hsdp", 4), [("fsdp", 2)]),
        (("ddp", 2), [("fsdp", 3)]),
        (("plain", 1), [("fsdp", 2)]),
    ],
    ids=str,
)
def test_any_layout_restores_into_any_other(path, before, after):
    expected = on_ranks(before[1], train_and_save, before[0], path)[0]
    assert len(expected) == 8 + 6 * 3
    tk.verify(path)
    for scheme, size in after:
        for restored in on_ranks(size, restore_and_train, scheme, path):
            assert_same(restored, expected)
    alone = new_state("plain", seed=2)
    tk.restore(path, alone)
    assert_same(gathered(alone), expected)
    with tk.open(path) as source:
        assert_same(source["model/up/weight"].read(), expected["up.weight"])
        assert_same(source["model/head/weight"][2:6, 1::2], expected["head.weight"][2:6, 1::2])


def run_until(rank, folder, last, background):
    state = new_state("fsdp", seed=last) | {"rng": tk.RandomState()}
    with tk.CheckpointManager(
        folder, every_steps=2, keep_last=1, distributed=True, background=background
    ) as m:
        done = m.resume(state)
        if not done:
            state |= new_state("fsdp")
            torch.manual_seed(rank)
        for step in range(done + 1, last + 1):
            train(state, 1)
            m.maybe_save(step, state)
    return done, gathered(state)


@pytest.mark.parametrize("background", [True, False])
def test_fsdp_resumes_bit_for_bit(tmp_path, background):
    unbroken = on_ranks(2, run_until, tmp_path / "unbroken", 8, background)
    on_ranks(2, run_until, tmp_path / "run", 5, background)
    for (done, values), (_, expected) in zip(
        on_ranks(2, run_until, tmp_path / "run", 8, background), unbroken, strict=True
    ):
        assert done == 4
        assert_same(values, expected)
    assert tk.CheckpointManager(tmp_path / "run").steps == [8]


def every_placement(rank, path):
    mesh = mesh_of(2, 2)

    def placed(values, placements):
        """In torch 2.5, `distribute_tensor` cannot cut a shard that is already empty."""
        return distribute_tensor(values, mesh, [Replicate()] * 2).redistribute(mesh, placements)

    choices = [Replicate(), Shard(0), Shard(1), Shard(2)]
    pairs = [(one, other) for one in choices for other in choices]
    values = torch.arange(5 * 3 * 1, dtype=torch.bfloat16).reshape(5, 3, 1)
    tk.save(path, [placed(values + n, p) for n, p in enumerate(pairs)], distributed=True)
    for turn in range(0, len(pairs), 3):
        state = [placed(values * 0, each) for each in pairs[turn:] + pairs[:turn]]
        loaded = tk.load(path, like=state, distributed=True)
        assert not any(each.to_local().any() for each in state)
        tk.restore(path, state, distributed=True)
        for number, (one, other) in enumerate(zip(state, loaded, strict=True)):
            assert_same(one.to_local(), placed(values + number, one.placements).to_local())
            assert other.placements == one.placements
            assert_same(other.to_local(), one.to_local())


def test_every_placement_restores_into_others(path):
    on_ranks(4, every_placement, path)
    assert [each.sum() for each in tk.load(path, framework="torch")][:3] == [105, 120, 135]


def save_replicas(rank, path):
    model = nn.Sequential(nn.Linear(1024, 1200), *(nn.Linear(200, 200) for _ in range(6)), nn.BatchNorm1d(2))
    wrapped = nn.parallel.DistributedDataParallel(model)
    model[-1].running_mean.fill_(rank + 5)
    with warned() as messages:
        tk.save(path, {"model": wrapped}, distributed=True)
    assert not messages
    return {name: whole(each) for name, each in model.state_dict().items()}


def test_replicas_are_written_once_and_shared_out(path):
    expected = on_ranks(2, save_replicas, path)[0]
    total = sum(each.nbytes for each in expected.values())
    written = [sum(f.stat().st_size for f in data_files(path) if f.name.split("-")[1] == r) for r in "01"]
    assert total < sum(written) < total * 1.01
    assert min(written) > total * 0.45
    with tk.open(path) as source:
        assert_same({name: source[f"model/{name.replace('.', '/')}"].read() for name in expected}, expected)
        assert source["model/7/running_mean"].read().tolist() == [5, 5]


def stage_of(layers, seed):
    torch.manual_seed(seed)
    every = nn.ModuleDict({str(number): nn.Linear(3, 3) for number in range(6)})
    model = nn.ModuleDict({str(number): every[str(number)] for number in layers})
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "step": 0}


def pipeline(rank, path, saves):
    state = stage_of(np.array_split(range(6), dist.get_world_size())[rank], seed=saves)
    if saves:
        sum(each.square().sum() for each in state["model"].parameters()).backward()
        state["optimizer"].step()
        tk.save(path, state | {"step": 9}, distributed=True)
    else:
        tk.restore(path, state, distributed=True).assert_consumed()
        assert state["step"] == 9
        with pytest.raises(tk.MismatchError, match="model/0"):  # which no rank takes now
            tk.restore(path, stage_of([rank + 3], 0), distributed=True)
    return gathered(state)


def test_pipeline_stages_hold_different_keys(path):
    def joined(stages):
        return dict(sorted(item for stage in stages for item in stage.items()))

    expected = joined(on_ranks(2, pipeline, path, True))
    assert len(expected) == 6 * 2 * 4
    assert_same(joined(on_ranks(3, pipeline, path, False)), expected)
    alone = stage_of(range(6), 5)
    tk.restore(path, alone)
    assert_same(gathered(alone), expected)


def ends_of(names, slope=1):
    torch.manual_seed(0)
    model = nn.ModuleDict(dict.fromkeys(names, nn.Linear(3, 3, bias=False)))
    optimizer = torch.optim.Adam(model.parameters())
    sum(each.sum() * slope for each in model.parameters()).backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def save_ends(rank, folder):
    own = [["embed", "head"][rank]]
    tk.save(folder / "equal", ends_of(own, 2), distributed=True)
    tk.save(folder / "unequal", ends_of(own, 2 + 2 * rank), distributed=True)


def test_a_weight_that_two_stages_share_is_tied_again_in_one_process(tmp_path):
    on_ranks(2, save_ends, tmp_path)
    for names in (["embed", "head"], ["head", "embed"]):
        state = ends_of(names)
        tk.restore(tmp_path / "equal", state).assert_consumed()
        assert_same(gathered(state), gathered(ends_of(names, 2)))
        with pytest.raises(tk.MismatchError, match=r"optimizer/state/model/.* is tied"):
            tk.restore(tmp_path / "unequal", state)


def fill_first_stage(rank, path):
    for fill, options in [
        (tk.restore, {"strict": False}),
        (tk.warm_start, {}),
        (tk.warm_start, {"assignment_map": {"body": "body"}}),
    ]:
        state = {["body", "head"][rank]: np.zeros(2)}
        assert fill(path, state, distributed=True, **options).missing == ["head"] * rank
        assert [each.tolist() for each in state.values()] == [[1 - rank] * 2]
        with pytest.raises(tk.MismatchError):
            fill(path, {f"new{rank}": np.zeros(2)}, distributed=True, **options)


def test_one_stage_may_be_all_new(path):
    tk.save(path, {"body": np.ones(2)})
    on_ranks(2, fill_first_stage, path)


TABLE = np.arange(60.0).reshape(6, 10)


def hand_made(rank, path, saves):
    if saves:
        start, stop = [(0, 4), (4, 4), (4, 6)][rank]
        state = {"rows": tk.Shard(torch.tensor(TABLE[start:stop]), (start, 0), (6, 10))}
        tk.save(path, state, distributed=True)
    else:
        state = {"rows": tk.Shard(np.zeros((6, 5)), (0, 5 * rank), (6, 10))}
        tk.restore(path, state, distributed=True)
        assert_same(state["rows"].local, TABLE[:, 5 * rank : 5 * rank + 5])


def test_hand_made_shards(path):
    on_ranks(3, hand_made, path, True)
    on_ranks(2, hand_made, path, False)
    assert_same(tk.load(path), {"rows": TABLE})
    corner = tk.Shard(np.zeros((2, 2)), (3, 8), (6, 10))
    tk.restore(path, {"rows": corner})
    assert_same(corner.local, TABLE[3:5, 8:])
    with pytest.raises(tk.MismatchError, match="rows"):
        tk.restore(path, {"rows": tk.Shard(np.zeros((2, 2)), (0, 0), (6, 11))})


def refusals(rank, path):
    mesh, ones = mesh_of(), np.ones(2)
    layer = nn.Linear(2, 2)
    nn.init.constant_(layer.weight, rank)
    partial = DTensor.from_local(torch.ones(2), mesh, [Partial()])
    weight = nn.Parameter(torch.ones(2))
    weight.grad, optimizer = torch.ones(2) * rank, torch.optim.Adam([weight])
    optimizer.step()
    for value, error, words in [
        (tk.Shard(ones, [3 * rank], [5]), tk.MismatchError, r"a gap at the element \[2\]"),
        (tk.Shard(ones, [rank], [3]), tk.MismatchError, r"an overlap at the element \[1\]"),
        (tk.Shard(ones * rank, [0], [2]), tk.MismatchError, "overlap"),
        (tk.Shard(ones, [2 * rank], [4 + rank]), tk.MismatchError, "differs"),
        (tk.Shard(ones, [3 * rank], [4]), tk.UnsupportedError, "rank 1.*outside"),
        (partial, tk.UnsupportedError, "Partial"),
        (rank, tk.MismatchError, "between rank 0 and rank 1: it is 0 and 1.*PerRank"),
        ([1] * rank, tk.MismatchError, "differs"),
        (None if rank else ones, tk.MismatchError, "differs"),
        (np.ones(2, [np.float32, np.float64][rank]), tk.MismatchError, "float32.*float64"),
        (layer, tk.MismatchError, "other values on rank 1"),
        (optimizer, tk.MismatchError, "exp_avg' has other values on rank 1"),
        (torch.Generator().manual_seed(rank), tk.MismatchError, "other values on rank 1.*PerRank"),
        (np.random.RandomState(rank), tk.MismatchError, "other values on rank 1.*PerRank"),
        (tk.PerRank(tk.Shard(ones, [2 * rank], [4])), tk.UnsupportedError, "Leave the PerRank out"),
        (tk.PerRank([fsdp(Net())]), tk.UnsupportedError, "Leave the PerRank out"),
        (object() if rank else 1, tk.UnsupportedError, "On rank 1"),
    ]:
        with pytest.raises(error, match=words) as raised:
            tk.save(path, {"good": ones, "culprit": value}, distributed=True)
        assert "culprit" in str(raised.value)
    sharded = {"w": distribute_tensor(torch.ones(4), mesh, [Shard(0)])}
    for call in (tk.save, tk.restore, tk.warm_start, tk.load):
        with pytest.raises(tk.UnsupportedError, match=r"'w' is sharded across processes.*distributed=True"):
            call(path, sharded)
    with pytest.raises(tk.UnsupportedError, match="convert"):
        tk.save(path.with_suffix(".safetensors"), sharded, distributed=True)


def test_what_makes_no_whole_is_refused_before_the_commit(path):
    tk.save(path, {"w": np.zeros(4, np.float32)})
    before = sorted(path.parent.rglob("*"))
    on_ranks(2, refusals, path)
    assert sorted(path.parent.rglob("*")) == before


def differing_state(rank, offset):
    torch.manual_seed(0)
    model, wrapped = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), nn.Linear(2, 2)
    flat = nn.BatchNorm1d(2).state_dict()
    wrapped.register_buffer("seen", torch.zeros(1))
    state = {"model": model, "ddp": nn.parallel.DistributedDataParallel(wrapped), "flat": flat}
    model.register_buffer("queue", torch.zeros(3))
    for tensor in (model.queue, model[1].running_mean, wrapped.seen, flat["running_var"]):
        tensor.fill_(rank + offset)
    return state | {"loss": torch.tensor(rank + offset), "same": torch.full((2,), offset)}


def differing_tensors(rank, path, saves):
    state = differing_state(rank, 0.5 if saves else 100.0)
    with warned() as messages:
        (tk.save if saves else tk.restore)(path, state, distributed=True)
    own = state["loss"], state["model"].queue
    firsts = state["model"][1].running_mean, state["ddp"].module.seen, state["flat"]["running_var"]
    return [{each.mean().item() for each in some} for some in (own, (*firsts, state["same"]))], messages


def test_other_tensors_that_differ_are_stored_for_each_rank(path):
    assert [messages for _, messages in on_ranks(2, differing_tensors, path, True)] == [[], []]
    assert on_ranks(2, differing_tensors, path, False) == [([{0.5}, {0.5}], []), ([{1.5}, {0.5}], [])]
    assert {"loss/1", "model/queue/1", "model/1/running_mean", "ddp/seen", "same"} <= set(keys_of(path))
    values, (message,) = on_ranks(3, differing_tensors, path, False)[2]
    assert values == [{0.5}, {0.5}]
    assert "'loss': the value of rank 0 is given to rank 2" in message


def save_disguised_weights(rank, path):
    changes = [
        lambda state: state.update(weight=state["weight"].detach()),
        lambda state: state.update(weight=state["weight"].half()),
        lambda state: state.update(kernel=state.pop("weight").t().clone()),
    ]
    for change in changes:
        layer = nn.Linear(2, 2, bias=False)
        nn.init.constant_(layer.weight, rank)
        layer.register_state_dict_post_hook(lambda _, state, *rest, change=change: change(state))
        with pytest.raises(tk.MismatchError, match=r"(weight|kernel)' has other values on rank 1"):
            tk.save(path, {"model": layer}, distributed=True)


def test_weights_that_differ_are_refused_however_they_are_given(path):
    on_ranks(2, save_disguised_weights, path)


def metric_on_ranks(rank, path, saves):
    import torchmetrics

    state = {"seen": torchmetrics.CatMetric(), "sum": torchmetrics.SumMetric(), "w": torch.ones(1)}
    if saves:
        for _ in range(rank + 1):
            state["seen"].update(rank)
            state["sum"].update(10.0)
    (tk.save if saves else tk.restore)(path, state, distributed=True)
    return len(state["seen"].value), state["sum"].sum_value.item()


def test_each_rank_gets_its_own_metric_back(path):
    pytest.importorskip("torchmetrics")
    saved = on_ranks(2, metric_on_ranks, path, True)
    assert on_ranks(3, metric_on_ranks, path, False) == [*saved, (0, 0)] == [(1, 10), (2, 20), (0, 0)]


def local_and_subgroup_calls(rank, folder):
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    pair = dist.new_group([1, 2])
    if rank == 0:
        tk.save(folder / "alone", model)
        with pytest.raises(tk.UnsupportedError, match="not in the group"):
            tk.save(folder / "pair", {}, distributed=pair)
    else:
        tk.save(folder / "pair", {"w": tk.Shard(np.array([rank]), [rank - 1], [2])}, distributed=pair)
    dist.barrier()


def test_a_call_is_local_or_for_a_group(tmp_path):
    on_ranks(3, local_and_subgroup_calls, tmp_path)
    assert keys_of(tmp_path / "alone") == ["weight", "bias"]
    assert tk.load(tmp_path / "pair")["w"].tolist() == [1, 2]


def warm_start_on_meta(rank, path, transposes):
    with torch.device("meta"):
        model = Net()
    state = {"model": fsdp(model), "optimizer": torch.optim.AdamW(model.parameters(), 0.01, foreach=False)}
    with tk.open(path) as source:
        source = source.transpose("(up|down).weight") if transposes else source
        assert not tk.warm_start(source, model, distributed=True).missing
    assert model.head.weight is model.embed.weight
    values = gathered(state)
    train(state, 2)
    assert not np.array_equal(whole(model.up.weight), values["up.weight"])
    return values


@pytest.mark.parametrize("format", ["huggingface", "tensorflow", "torch", "tensorkeep"])
def test_any_source_warm_starts_a_model_on_the_meta_device(path, format):
    expected = gathered(new_state("plain", seed=3))
    transposes = format in ("tensorflow", "tensorkeep")
    stored = {k: v.T if transposes and k in ("up.weight", "down.weight") else v for k, v in expected.items()}
    tk.save(path, stored, format=format)
    for values in on_ranks(3, warm_start_on_meta, path, transposes):
        assert_same(values, expected)


def restore_on_meta(rank, path):
    with torch.device("meta"):
        state = new_state("fsdp")
    tk.restore(path, state, distributed=True)
    values = gathered(state)
    train(state, 1)
    return values


def test_a_run_resumes_into_the_meta_device(path):
    expected = on_ranks(2, train_and_save, "fsdp", path)[0]
    assert_same(on_ranks(3, restore_on_meta, path)[2], expected)


def bytes_read(rank, path, format):
    def counter():
        with open("/proc/self/io") as file:
            return int(file.readline().split()[1])

    size = dist.get_world_size()
    rows = -(-4096 // size)
    shard = tk.Shard(
        np.zeros((min(rows, 4096 - rank * rows), 1024), np.int32), (rank * rows, 0), (4096, 1024)
    )
    if format is None:
        shard.local[:] = np.arange(len(shard.local))[:, None] + rank * rows
        return tk.save(path, {"w": shard}, distributed=True)
    tk.restore(path, {"w": shard}, distributed=True)  # which imports what it needs
    before = counter()
    tk.restore(path, {"w": shard}, distributed=True)
    assert (np.arange(len(shard.local)) + rank * rows == shard.local.T).all()
    return counter() - before - shard.local.nbytes


@pytest.mark.parametrize("format", ["tensorkeep", "huggingface"])
def test_a_rank_reads_its_share_and_at_most_two_chunks(tmp_path, format):
    on_ranks(2, bytes_read, tmp_path / "rows", None)
    with tk.open(tmp_path / "rows") as source:
        chunk = source["w"].spec.chunk_bytes
        tk.save(tmp_path / "huggingface", source, format="huggingface")
    path = tmp_path / ("rows" if format == "tensorkeep" else format)
    assert all(0 <= excess <= 2 * chunk for excess in on_ranks(3, bytes_read, path, format))


def test_an_even_split_is_one_row_of_the_manifest(path):
    on_ranks(4, bytes_read, path, None)
    (layout,) = json.loads((path / "manifest.json").read_text())["layouts"]
    assert layout == [
        {"writer": 0, "offset": [0, 0], "shape": [1024, 1024], "length": 4, "axis": 0, "stride": 1}
    ]


def on_parts_of_the_mesh(rank, path):
    """Two stages of a pipeline, or two replicas, each on a mesh of its own."""
    mesh = mesh_of(2, 2)["tensor"]

    def layer(seed, placement):
        values = distribute_tensor(torch.arange(4.0) + seed, mesh, [placement])
        return {"w": nn.Parameter(values)}

    for placement in (Shard(0), Replicate()):
        with pytest.raises(tk.MismatchError, match=r"'w'.*rank 2.*a key of its own"):
            tk.save(path, layer(rank // 2, placement), distributed=True)
        tk.save(path, layer(7, placement), distributed=True)
        assert tk.load(path, distributed=True)["w"].tolist() == [7, 8, 9, 10]
        tk.save(path, {rank // 2: layer(rank // 2, placement)}, distributed=True)
        assert tk.load(path, distributed=True)[1]["w"].tolist() == [1, 2, 3, 4]


def test_one_key_on_two_meshes_must_have_the_same_values(path):
    on_ranks(4, on_parts_of_the_mesh, path)
