import copy

import pytest
import torch
from helpers import assert_same, data_files, run_python
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.swa_utils import AveragedModel

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)")


def network():
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.BatchNorm1d(4), nn.Linear(4, 2))
    if not model[0].weight.is_meta:
        model(torch.randn(5, 3))
    return model


class Tied(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 40), nn.Linear(40, 50, bias=False)
        if tied:
            self.head.weight = self.embed.weight


def round_trip(path, saved, live, **options):
    tk.save(path, {"model": saved})
    return tk.restore(path, {"model": live}, **options)


def test_a_module_is_filled_in_place_under_its_own_names(path):
    saved, live = network(), network()
    address = live[0].weight.data_ptr()
    status = round_trip(path, saved, live)
    assert_same(live.state_dict(), saved.state_dict())
    assert live[0].weight.data_ptr() == address
    assert (
        status.restored == list(tk.open(path)) == [f"model/{k.replace('.', '/')}" for k in saved.state_dict()]
    )
    assert_same(tk.load(path, framework="torch")["model"]["0"], dict(saved[0].state_dict()))


def test_a_mismatch_in_the_last_layer_leaves_the_first(path):
    live = network()
    live[3] = nn.Linear(4, 3)
    before = copy.deepcopy(live.state_dict())
    with pytest.raises(tk.MismatchError, match="model/3/weight"):
        round_trip(path, network(), live)
    assert_same(live.state_dict(), before)
    saved = network()
    round_trip(path, saved, live, skip="model/3/")
    assert_same([live[0].weight.data, live[3].weight.data], [saved[0].weight.data, before["3.weight"]])


@pytest.mark.parametrize("change", [lambda: nn.BatchNorm1d(5), lambda: nn.BatchNorm1d(4).double()])
def test_a_module_with_its_own_load_still_refuses_wrong_tensors(path, change):
    with pytest.raises(tk.MismatchError, match="running_mean"):
        round_trip(path, nn.BatchNorm1d(4), change())


def test_a_state_dict_and_a_module_stand_for_each_other(path):
    saved, live = network(), network()
    round_trip(path, saved.state_dict(), live)
    assert_same(live.state_dict(), saved.state_dict())
    assert tk.load(path)["model"]._metadata == saved.state_dict()._metadata
    live = network()
    round_trip(path, saved, live.state_dict())
    assert_same(live.state_dict(), saved.state_dict())


def test_batch_norm_of_this_version_does_not_excuse_a_missing_count(path):
    saved = network().state_dict()
    for name in [name for name in saved if "tracked" in name]:
        del saved[name]
    with pytest.raises(tk.MismatchError, match="num_batches_tracked"):
        round_trip(path, saved, network())


def wrap_children(wrap):
    return lambda model: nn.Sequential(*map(wrap, model))


WRAPPERS = {
    "compile": lambda model: torch.compile(model, backend="eager"),
    "compiled_children": wrap_children(lambda child: torch.compile(child, backend="eager")),
    "parallel": nn.DataParallel,
    "recomputed_children": wrap_children(checkpoint_wrapper),
    "all": lambda model: nn.DataParallel(checkpoint_wrapper(torch.compile(model, backend="eager"))),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_wrappers_add_nothing_to_keys(path, wrap):
    saved, bare, inner = network(), network(), network()
    round_trip(path, wrap(saved), bare)
    round_trip(path, bare, wrap(inner))
    assert_same(inner.state_dict(), saved.state_dict())


@pytest.mark.processes
def test_distributed_data_parallel(path, tmp_path):
    run_python(
        """
        import os, sys, torch, tensorkeep as tk
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=0, world_size=1)
        saved, live = (torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)) for _ in range(2))
        tk.save(sys.argv[1], {"model": saved})
        tk.restore(sys.argv[1], {"model": live})
        assert torch.equal(live.module.weight, saved.module.weight)
        torch.distributed.destroy_process_group()
        """,
        path,
        tmp_path / "rendezvous",
    )
    assert list(tk.open(path)) == ["model/weight", "model/bias"]


def test_an_averaged_model_keeps_its_real_child_called_module(path):
    saved, live = AveragedModel(network()), AveragedModel(network())
    saved.update_parameters(network())
    round_trip(path, nn.DataParallel(saved), live)
    assert {"model/n_averaged", "model/module/0/weight"} <= set(tk.open(path))
    assert_same(live.state_dict(), saved.state_dict())


@pytest.mark.parametrize(
    "as_saved", [lambda model: model, nn.Module.state_dict], ids=["module", "state_dict"]
)
@pytest.mark.parametrize("tied", [True, False])
def test_tied_weights_are_stored_once_and_the_target_keeps_its_own_ties(path, as_saved, tied):
    saved, live = Tied(), Tied(tied)
    round_trip(path, as_saved(saved), live)
    assert data_files(path)[0].stat().st_size < 1.1 * saved.embed.weight.nbytes
    assert_same(live.state_dict(), saved.state_dict())
    assert (live.head.weight is live.embed.weight) == tied


def test_a_tied_target_refuses_unequal_values(path):
    with pytest.raises(tk.MismatchError, match="tied"):
        round_trip(path, Tied(False), Tied())


class Extra(nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize(
    "extra", [{"a.b": (1, torch.ones(3)), 2: {"x"}}, torch.ones(5), "text", None], ids=repr
)
@pytest.mark.parametrize("fresh", [None, {"other": 1}, torch.zeros(1)], ids=repr)
def test_extra_state_is_open(path, extra, fresh):
    live = nn.Sequential(Extra(fresh))
    round_trip(path, nn.Sequential(Extra(extra)), live)
    assert_same(live[0].extra, extra)


def scaled_by_hooks():
    """Stores twice its weight, under another name."""

    def store(module, state, prefix, metadata):
        state[prefix + "twice"] = state.pop(prefix + "weight") * 2

    def load(module, state, prefix, *rest):
        state[prefix + "weight"] = state.pop(prefix + "twice") / 2

    layer = nn.Linear(2, 2)
    layer.register_state_dict_post_hook(store)
    layer.register_load_state_dict_pre_hook(load)
    return nn.Sequential(layer)


def test_hooks_that_copy_and_rename(path):
    saved, live = scaled_by_hooks(), scaled_by_hooks()
    finished = []
    live.register_load_state_dict_post_hook(lambda *arguments: finished.append(True))
    assert "model/0/twice" in round_trip(path, saved, live).restored
    assert_same(live[0].weight, saved[0].weight)
    assert finished == [True]


def test_a_key_that_a_module_gives_but_does_not_take_is_refused(path):
    live = scaled_by_hooks()
    live[0]._load_state_dict_pre_hooks.clear()
    with pytest.raises(tk.MismatchError, match=r"'model/0/twice'.*does not take it back"):
        round_trip(path, scaled_by_hooks(), live)


def test_a_load_hook_migrates_old_keys(path):
    saved = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 2)), nn.Linear(2, 2))
    live = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)), nn.Linear(2, 2))
    round_trip(path, saved, live).assert_consumed()
    inputs = torch.randn(1, 3)
    assert_same(live(inputs), saved(inputs))


def test_versions_reach_the_load_which_may_swap_values(path):
    class Swapped(nn.Module):
        def __init__(self, version):
            super().__init__()
            self._version = version
            self.a, self.b = nn.Parameter(torch.randn(2)), nn.Parameter(torch.randn(2))

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata["version"] < self._version:
                state[prefix + "a"], state[prefix + "b"] = state[prefix + "b"], state[prefix + "a"]
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    for version, order in ((1, "ba"), (2, "ba"), (3, "ab")):
        saved, live = Swapped(version), Swapped(3)
        round_trip(path, nn.Sequential(nn.DataParallel(saved)), nn.Sequential(live))
        assert_same([live.a, live.b], [getattr(saved, name) for name in order])


def test_a_name_that_is_both_a_tensor_and_a_prefix(path):
    def make(value):
        layer = nn.Linear(2, 2)
        layer.limit = torch.tensor(value)
        layer.register_state_dict_post_hook(
            lambda m, state, prefix, _: state.update({"weight.max.abs": m.limit})
        )
        layer.register_load_state_dict_pre_hook(lambda m, state, *rest: state.pop("weight.max.abs") and None)
        return layer

    live = make(0.0)
    round_trip(path, make(3.0), live)
    assert live.limit == 3


@pytest.mark.on_host
def test_a_dynamically_quantized_module(path):
    saved, live = (torch.ao.quantization.quantize_dynamic(network().eval()) for _ in range(2))
    round_trip(path, saved, live)
    inputs = torch.randn(2, 3)
    assert_same(live(inputs), saved(inputs))


@pytest.mark.on_host
def test_quantization_observers_resize_their_buffers(path):
    def make():
        model = nn.Sequential(nn.Linear(3, 4))
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
        return torch.ao.quantization.prepare_qat(model)

    saved, live = make(), make()
    saved(torch.randn(2, 3))
    round_trip(path, saved, live)
    assert_same(live.state_dict(), saved.state_dict())


def test_lazy_modules_take_their_shapes_from_the_checkpoint(path):
    saved = network()
    live = nn.Sequential(nn.LazyLinear(4), nn.ReLU(), nn.LazyBatchNorm1d(), nn.LazyLinear(2))
    with pytest.raises(tk.UnsupportedError, match=r"'model/0/weight'.*forward pass"):
        tk.save(path, {"model": live})
    weight = live[0].weight
    round_trip(path, saved, live)
    inputs = torch.randn(2, 3)
    assert_same(live(inputs), saved(inputs))
    assert live[0].weight is weight


def test_a_meta_module_keeps_its_ties_and_its_optimizer(path):
    saved = Tied()
    with torch.device("meta"):
        live = Tied()
    live.embed.weight.no_decay = True
    optimizer = torch.optim.SGD(live.parameters())
    round_trip(path, saved, live)
    assert_same(live.state_dict(), saved.state_dict())
    assert optimizer.param_groups[0]["params"][0] is live.head.weight is live.embed.weight
    assert live.embed.weight.requires_grad
    assert live.embed.weight.no_decay


def test_buffers_left_on_meta_are_reported(path):
    with torch.device("meta"):
        live = network()
        live.register_buffer("mask", torch.ones(2), persistent=False)
    with pytest.warns(UserWarning, match="meta device.*'mask'"):
        assert "'mask'" in str(round_trip(path, network(), live))


def test_load_makes_a_new_module_from_an_abstract_one(path):
    saved = network()
    tk.save(path, saved)
    with torch.device("meta"):
        like = network()
    assert_same(tk.load(path, like=like).state_dict(), saved.state_dict())
    assert like[0].weight.is_meta


def test_a_module_inside_an_objects_state_is_filled(path):
    class Trainer:
        def __init__(self):
            self.model = network()

        def state_dict(self):
            return {"model": self.model}

        def load_state_dict(self, state):
            self.model = state["model"]

    saved, live = Trainer(), Trainer()
    round_trip(path, saved, live)
    assert_same(live.model.state_dict(), saved.model.state_dict())
    saved.state_dict = dict
    with pytest.raises(tk.MismatchError, match=r"Missing.*model/model/0/weight"):
        round_trip(path, saved, live)


def test_a_scripted_module(path):
    saved, live = network(), torch.jit.script(network())
    round_trip(path, saved, live)
    assert_same(live.state_dict(), saved.state_dict())


class Lenient(nn.Sequential):
    def load_state_dict(self, state):
        own = self.state_dict()
        return super().load_state_dict(
            {k: v for k, v in state.items() if own[k].shape == v.shape}, strict=False
        )


@pytest.mark.parametrize("layers", [[4, 4], [9]], ids=["missing", "shape"])
def test_a_lenient_load_does_not_make_the_restore_lenient(path, layers):
    with pytest.raises(tk.MismatchError):
        round_trip(path, Lenient(nn.Linear(4, 4)), Lenient(*(nn.Linear(size, size) for size in layers)))


def test_skip_with_a_load_that_is_always_strict(path):
    class Strict(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict(state)

    saved, live = Strict(2, 2), Strict(2, 2)
    bias = live.bias.tolist()
    round_trip(path, saved, live, skip="bias")
    assert (live.weight.tolist(), live.bias.tolist()) == (saved.weight.tolist(), bias)


def giving_copies(model):
    model.register_state_dict_post_hook(
        lambda _, state, *rest: state.update({k: v.clone() for k, v in state.items()})
    )
    return model


def test_a_tie_behind_a_hook_refuses_unequal_values(path):
    with pytest.raises(tk.MismatchError, match="tied"):
        round_trip(path, Tied(False), giving_copies(Tied()))


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: nn.LSTM(3, 3), marks=pytest.mark.on_host),
        lambda: nn.utils.weight_norm(nn.Linear(3, 3)),
        lambda: giving_copies(nn.Linear(3, 3)),
    ],
    ids=["lstm", "weight_norm", "hook"],
)
def test_meta_modules_that_hold_on_to_their_parameters(path, make):
    saved, inputs = make(), torch.randn(2, 3)
    with torch.device("meta"):
        live = make()
    round_trip(path, saved, live)
    for model in (saved, live):
        model(inputs)[0].sum().backward()
    assert_same(*([parameter.grad for parameter in model.parameters()] for model in (live, saved)))
