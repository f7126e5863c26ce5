"""Each private name that tensorkeep uses still exists, and still means what `private.py` takes it to mean."""

import copy
import importlib
import multiprocessing
import signal
import sys
from collections import OrderedDict

import pytest
from ranks import on_ranks
from tiny_models import tiny_unet

torch = pytest.importorskip("torch")
private = importlib.import_module("tensorkeep.frameworks.torch.private")
nn, schedules = torch.nn, torch.optim.lr_scheduler

pytestmark = pytest.mark.on_host


def sgd():
    return torch.optim.SGD(nn.Linear(2, 2).parameters(), lr=1.0)


def nothing(*_):
    pass


def test_a_dispatch_mode_sees_operations():
    seen = []

    class Watcher(private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    with Watcher():
        torch.ones(2).neg()
    assert seen == ["ones", "neg"]


def test_writes_are_counted():
    tensor = torch.ones(2)
    before = private.writes_to(tensor)
    tensor.add_(1)
    assert private.writes_to(tensor) == before + 1


def test_views_share_a_storage_id_even_when_empty():
    one, other = torch.ones(0, 2), torch.ones(0, 2)
    ids = [private.storage_id(each.untyped_storage()) for each in (one, one.T, other)]
    assert ids[0] == ids[1] != ids[2]


def test_the_leaves_of_a_nest():
    assert private.leaves_of(([1, {"a": 2}], 3)) == [1, 2, 3]


def test_a_meta_tensor_gets_memory_by_a_swap():
    tensor = torch.empty(2, device="meta")
    private.swap_contents(tensor, torch.ones(2))
    assert tensor.tolist() == [1, 1]


def test_a_subclass_is_made_without_its_constructor():
    class Odd(nn.Parameter):
        def __new__(cls):
            raise AssertionError

    tensor = torch.ones(2)
    made = private.as_subclass(Odd, tensor, True)
    assert (type(made), made.requires_grad, made.data_ptr()) == (Odd, True, tensor.data_ptr())


def test_a_sparse_tensor_gives_its_duplicates():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    parts = private.uncoalesced_parts(tensor)
    assert (parts["indices"].tolist(), parts["values"].tolist()) == ([[1, 1]], [2, 3])


@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")
def test_quantized_tensors_are_allocated():
    whole = private.empty_quantized((2, 3), dtype=torch.qint8, scale=0.5, zero_point=1)
    assert (whole.shape, whole.q_scale(), whole.q_zero_point()) == ((2, 3), 0.5, 1)
    options = {"scales": torch.tensor([1.0, 2.0]), "zero_points": torch.tensor([0, 1]), "axis": 0}
    by_row = private.empty_quantized((2, 3), dtype=torch.qint8, **options)
    assert by_row.q_per_channel_scales().tolist() == [1, 2]


def dtensors(rank):
    from sharded_model import mesh_of
    from torch.distributed.tensor import Shard, distribute_tensor

    tensor = distribute_tensor(torch.arange(4.0), mesh_of(), [Shard(0)])
    assert private.shard_of(tensor).tolist() == [2 * rank, 2 * rank + 1]
    private.set_shard(tensor, torch.full((2,), 7.0))
    assert tensor.full_tensor().tolist() == [7] * 4
    other = private.dtensor_like(tensor, torch.full((2,), rank))
    assert (other.dtype, other.full_tensor().tolist()) == (torch.int64, [0, 0, 1, 1])


def stores(rank):
    store = private.store_of(torch.distributed.group.WORLD)
    store.set(f"from {rank}", str(rank))
    assert store.get(f"from {1 - rank}") == str(1 - rank).encode()
    torch.distributed.barrier()


def fsdp1(rank):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = nn.Linear(2, 2)
    assert not private.is_flattened(model.weight)
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    assert [private.is_flattened(each) for each in model.parameters()] == [True, True]


def fsdp2(rank):
    from sharded_model import can_run, fully_shard, mesh_of
    from torch.distributed._composable.fsdp import CPUOffloadPolicy  # Every release has it here.

    assert private.offloaded_parameters(nn.Linear(2, 2)) == []
    model = fully_shard(nn.Linear(2, 2), mesh=mesh_of())
    assert private.offloaded_parameters(model) == []
    if can_run(model):
        model(torch.ones(2))
    else:  # The first forward pass would do this.
        model._get_fsdp_state()._fsdp_param_group._register_state_dict_hooks()
    (saving,) = private.hooks_before_save(model).values()
    (loading,) = private.hooks_before_load(model).values()
    assert saving.__module__.startswith(private.FSDP2_PACKAGES)
    assert loading.hook.__module__.startswith(private.FSDP2_PACKAGES)
    model = fully_shard(nn.Linear(2, 2), mesh=mesh_of(), offload_policy=CPUOffloadPolicy(pin_memory=False))
    assert list(map(id, private.offloaded_parameters(model))) == [id(model.weight), id(model.bias)]


def zero(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def new(**options):
        return ZeroRedundancyOptimizer(nn.Linear(2, 2).parameters(), torch.optim.SGD, lr=1.0, **options)

    optimizer = new()
    assert not private.overlaps_with_ddp(optimizer)
    assert private.overlaps_with_ddp(new(overlap_with_ddp=True))
    assert not private.is_consolidated(optimizer)
    optimizer.consolidate_state_dict()
    assert private.is_consolidated(optimizer) == (rank == 0)
    optimizer.optim.param_groups[0]["lr"] = 0.25
    private.expose_local_settings(optimizer)
    assert optimizer.param_groups[0]["lr"] == 0.25


@pytest.mark.processes
@pytest.mark.parametrize("case", [dtensors, stores, fsdp1, fsdp2, zero])
def test_the_names_of_a_distributed_job(case):
    on_ranks(2, case)


def test_a_module_gives_its_own_tables():
    module = nn.Linear(2, 2, bias=False)
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("unsaved", torch.ones(1), persistent=False)
    module.add_module("absent", None)
    assert list(private.parameters_of(module)) == ["weight", "bias"]
    assert private.submodules_of(module) == {"absent": None}
    assert [name for name, _ in private.tensors_of(module)] == ["weight", "bias", "kept", "unsaved"]
    assert set(private.unsaved_buffers(module)) == {"unsaved"}
    private.buffers_of(module)["kept"] = None
    assert module.kept is None


@pytest.mark.parametrize(
    ("hooks_of", "register"),
    [
        (private.hooks_before_save, "register_state_dict_pre_hook"),
        (private.hooks_after_save, "register_state_dict_post_hook"),
        (private.hooks_before_load, "register_load_state_dict_pre_hook"),
        (private.hooks_after_load, "register_load_state_dict_post_hook"),
    ],
)
def test_a_module_gives_its_hooks(hooks_of, register):
    module = nn.Module()
    assert not hooks_of(module)
    getattr(module, register)(lambda *_: None)
    assert len(hooks_of(module)) == 1


def test_saving_and_loading_go_through_two_methods_with_the_version():
    module, calls = nn.BatchNorm1d(2), []
    state = module.state_dict()
    assert private.metadata_of(state) == {"": {"version": private.version_of(module)}}
    assert private.metadata_of(dict(state)) is None
    setattr(module, private.SAVE_METHOD, lambda *_: calls.append("saved"))
    setattr(module, private.LOAD_METHOD, lambda state, prefix, metadata, *_: calls.append(metadata))
    state = OrderedDict(module.state_dict())
    private.set_metadata(state, {"": {"version": 7}})
    module.load_state_dict(state)
    assert calls == ["saved", {"version": 7}]


def test_the_key_of_extra_state():
    class Extra(nn.Module):
        def get_extra_state(self):
            return 1

    assert Extra().state_dict() == {private.EXTRA_STATE: 1}


def test_the_key_of_packed_weights():
    packed = torch.ao.nn.quantized.Linear(2, 2).state_dict()
    assert f"{private.PACKED_WEIGHTS}.{private.PACKED_WEIGHTS}" in packed


def test_wrappers_have_their_classes_and_children():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    inner = nn.Linear(2, 2)
    compiled = torch.compile(inner, backend="eager")
    for wrapper, (origin, name, child) in [
        (compiled, private.COMPILED),
        (checkpoint_wrapper(inner), private.CHECKPOINTED),
    ]:
        assert isinstance(wrapper, getattr(sys.modules[origin], name))
        assert dict(wrapper.named_children()) == {child: inner}
    assert private.uncompiled(compiled) is private.uncompiled(inner) is inner


def test_a_lazy_module_has_its_hook_until_it_has_run():
    module = nn.LazyLinear(2)
    assert (private.has_lazy_hook(module), len(private.hooks_before_load(module))) == (True, 1)
    module(torch.ones(3))
    assert (private.has_lazy_hook(module), len(private.hooks_before_load(module))) == (False, 0)


@pytest.mark.parametrize(
    "register", ["register_load_state_dict_pre_hook", "register_load_state_dict_post_hook"]
)
def test_an_optimizer_tells_of_its_hooks(register):
    optimizer = sgd()
    assert private.takes_load_hooks(optimizer)
    assert private.takes_step_hooks(optimizer)
    assert not private.has_load_hooks(optimizer)
    getattr(optimizer, register)(nothing)
    assert private.has_load_hooks(optimizer)


def test_a_scheduler_has_its_parts_rates_and_bookkeeping():
    optimizer = sgd()
    part = schedules.ExponentialLR(optimizer, 0.5)
    for whole in schedules.ChainedScheduler([part]), schedules.SequentialLR(optimizer, [part], []):
        assert list(getattr(whole, private.SCHEDULER_PARTS)) == [part]
        assert len(whole.state_dict()[private.SCHEDULER_PARTS]) == 1
    setattr(part, private.LAST_RATES, [0.125])
    assert part.get_last_lr() == [0.125]
    expected = private.SCHEDULER_BOOKKEEPING - {private.SCHEDULER_PARTS}
    found = {name for name in vars(part) if name.startswith("_")}
    assert found | {"_is_initial"} == expected  # Older releases lack that one.


@pytest.mark.parametrize("name", ["cos", "linear"])
def test_swa_has_its_functions_and_gives_one_or_its_name(name):
    scheduler = torch.optim.swa_utils.SWALR(sgd(), 0.1, anneal_strategy=name)
    assert scheduler.anneal_func is private.anneal_functions()[name]
    state = scheduler.state_dict()
    assert "anneal_func" in state or state[private.ANNEAL_STRATEGY] == name


def test_a_metric_has_its_defaults_counters_and_caches():
    torchmetrics = pytest.importorskip("torchmetrics")
    metric = torchmetrics.SumMetric()
    running = torchmetrics.wrappers.Running(copy.deepcopy(metric), window=3)
    for each in (metric, running):
        each.update(2.0)
    assert [
        vars(each)[name] for each, name in zip((metric, running), private.METRIC_COUNTERS, strict=True)
    ] == [1, 1]
    assert set(private.METRIC_CACHES) <= vars(metric).keys()
    assert private.metric_defaults(metric) == {"sum_value": 0}
    assert metric.compute() == 2
    metric.sum_value = torch.tensor(5.0)
    private.clear_metric_result(metric)
    assert metric.compute() == 5


def test_a_merged_dora_layer_has_caches():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=1, target_modules=["0"], use_dora=True)
    layer = peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(2, 2)))[0]
    layer.merge()
    assert vars(layer)[private.LORA_CACHES]


def test_accelerate_has_its_optimizers_and_its_flag():
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True)
    try:
        optimizer = accelerator.prepare(sgd())
        assert private.optimizers_of(accelerator) == [optimizer]
        assert not private.takes_load_hooks(optimizer)
        assert not private.takes_step_hooks(optimizer)
        accelerator.sync_gradients = True
        private.mark_accumulating(optimizer)
        assert not accelerator.sync_gradients
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()


# The rest are the names that layers use which may not import torch.


def name_of_target(batch):
    return multiprocessing.current_process()._target.__name__


@pytest.mark.processes
@pytest.mark.skipif(sys.platform != "linux", reason="Workers are shielded only on Linux.")
def test_a_loader_has_its_workers_and_its_handler():
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, persistent_workers=True, collate_fn=name_of_target, multiprocessing_context="fork"
    )
    assert list(loader) == ["_worker_loop"]
    first = iter(loader)
    assert loader._iterator is first
    loader._iterator = None
    assert iter(loader) is not first


def test_the_handler_for_dead_workers_is_known_by_its_module(monkeypatch):
    handling = importlib.import_module("torch.utils.data._utils.signal_handling")
    if not hasattr(signal, "SIGCHLD"):
        pytest.skip("This system has no SIGCHLD.")
    # torch installs it only once in a process, and another test may have replaced it since.
    monkeypatch.setattr(handling, "_SIGCHLD_handler_set", False)
    before = signal.getsignal(signal.SIGCHLD)
    try:
        handling._set_SIGCHLD_handler()
        assert signal.getsignal(signal.SIGCHLD).__module__ == handling.__name__
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_a_stateful_loader_tells_of_its_early_iterator_and_its_end():
    loader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader([0, 1])
    assert loader.state_dict()["_iterator_finished"] is False
    assert vars(loader)["_initial_iter_for_state_dict"] is True
    assert len(list(loader)) == 2
    assert loader.state_dict()["_iterator_finished"] is True


def test_an_empty_wrapper_has_the_class_and_the_shape_but_no_attributes():
    from subclasses import Scaled

    wrapper = private.empty_wrapper(torch.empty(2, 3, device="meta"), "cpu", Scaled)
    assert (type(wrapper), wrapper.shape, wrapper.is_cpu, vars(wrapper)) == (Scaled, (2, 3), True, {})
    parameter = nn.Parameter(Scaled.of(torch.ones(2, 3)))
    assert isinstance(parameter, nn.Parameter)
    private.unmark_parameter(parameter)
    assert not isinstance(parameter, nn.Parameter)


def test_torchao_makes_its_moments_on_request():
    optimizer = pytest.importorskip("torchao.optim").AdamW8bit(nn.Linear(2, 2).parameters())
    assert private.makes_low_bit_moments(optimizer)
    assert not private.makes_low_bit_moments(sgd())
    assert private.low_bit_moment(optimizer, torch.ones(4096), True).signed
    assert type(private.low_bit_moment(optimizer, torch.ones(256), False)) is torch.Tensor
    assert not private.low_bit_moment(optimizer, torch.ones(256), False, even_if_small=True).signed


def test_names_that_only_some_schedulers_have():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1)
    one_cycle = vars(torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, 10, anneal_strategy="linear"))
    cyclic = vars(torch.optim.lr_scheduler.CyclicLR(optimizer, 0.1, 1))
    assert [one_cycle[name] for name in private.ANNEAL_KINDS if name in one_cycle] == ["linear"]
    assert private.SCHEDULER_NOVELTIES & cyclic.keys()


def test_result_of_a_collective_is_pending():
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    assert private.is_pending(AsyncCollectiveTensor(torch.ones(1)))
    assert not private.is_pending(torch.ones(1))


def test_cache_of_torchaos_float8_weights():
    module = pytest.importorskip("torchao.float8.fsdp_utils")
    weight = module.WeightWithDynamicFloat8CastTensor(
        torch.ones(2), None, torch.float8_e4m3fn, torch.ones(())
    )
    assert set(private.SUBCLASS_CACHES) < set(weight.__tensor_flatten__()[0])


def test_origin_of_a_diffusers_model(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    tiny_unet().save_pretrained(tmp_path)
    assert str(diffusers.UNet2DModel.from_pretrained(tmp_path).config[private.DIFFUSERS_ORIGIN]) == str(
        tmp_path
    )
