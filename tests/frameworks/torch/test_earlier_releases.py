"""Files that torch's own `load_state_dict` takes, from earlier releases or from wrapped models, restore."""

import copy
import itertools
from collections import OrderedDict

import pytest
from helpers import assert_same, keys_of

import tensorkeep as tk

torch = pytest.importorskip("torch")
nn, schedules = torch.nn, torch.optim.lr_scheduler
pytestmark = pytest.mark.on_host


@pytest.fixture
def file(tmp_path):
    return tmp_path / "old.pt"


def normed(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 3), nn.Sequential(nn.BatchNorm1d(3)))
    model(torch.randn(4, 2))
    return model


def without_counter(weights):
    return {name: each for name, each in weights.items() if "num_batches" not in name}


@pytest.mark.parametrize("form", ["no versions", "old versions", "wrapped", "safetensors"])
def test_a_norm_without_its_counter(file, form):
    saved, live = normed(0), normed(1)
    weights = OrderedDict(
        without_counter((nn.DataParallel(saved) if form == "wrapped" else saved).state_dict())
    )
    if form == "old versions":
        weights._metadata = {name: {"version": 1} for name, _ in saved.named_modules()}
    file = file.with_suffix(".safetensors") if form == "safetensors" else file
    tk.save(file, weights) if form == "safetensors" else torch.save(weights, file)
    tk.restore(file, live).assert_consumed()
    assert_same(live.state_dict(), saved.state_dict())


def test_a_meta_template_gets_no_count_out_of_nowhere(file):
    torch.save(without_counter(normed(0).state_dict()), file)
    assert tk.load(file, like=normed(1))[1][0].num_batches_tracked == 1
    with pytest.raises(tk.MismatchError, match="num_batches_tracked"):
        tk.load(file, like=normed(1).to("meta"))


def test_a_file_that_should_have_the_counter_is_refused_without_it(file):
    weights = normed(0).state_dict()
    del weights["1.0.num_batches_tracked"]
    torch.save(weights, file)
    with pytest.raises(tk.MismatchError, match="num_batches_tracked"):
        tk.restore(file, normed(1))


def test_a_whole_module_from_before_0_4(file):
    class OldParameter:
        def __init__(self, data):
            self.data = data

        def __reduce_ex__(self, protocol):
            return nn.Parameter, (self.data,), (True, False, None)

    saved, live = normed(0), normed(1)
    old = copy.deepcopy(saved)
    del old[1][0]._buffers["num_batches_tracked"]
    for module in old.modules():
        module._parameters.update(
            {name: OldParameter(each.data) for name, each in module._parameters.items()}
        )
    torch.save(old, file, _use_new_zipfile_serialization=False)
    assert keys_of(file) == list(without_counter(saved.state_dict()))
    tk.restore(file, live)
    assert_same(live.state_dict(), saved.state_dict())


def test_migrated_weights_count_as_loaded(file, caplog):
    with pytest.warns(FutureWarning):
        old = nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 2)))
    torch.save(old.state_dict(), file)
    status = tk.warm_start(
        file, live := nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
    )
    torch.testing.assert_close(live[0].weight, old[0].weight)
    assert all("INIT_FROM_CKPT" in line for line in str(status).splitlines() if line.startswith("name ="))
    assert not caplog.records


# Wrappers


def wrapped(model, how):
    if "inner" in how:
        model[1] = torch.compile(model[1])
    for wrapper in how.split():
        model = {"parallel": nn.DataParallel, "compiled": torch.compile}.get(wrapper, lambda same: same)(
            model
        )
    return model


def test_any_wrapping_restores_into_any_other(file):
    ways = ["", "parallel", "compiled", "parallel compiled", "compiled parallel", "inner", "inner parallel"]
    for stored, live in itertools.product(ways, repeat=2):
        saved, model = normed(0), normed(1)
        expected, tensors = saved.state_dict(), model.state_dict()
        torch.save({"model": wrapped(saved, stored).state_dict()}, file)
        tk.restore(file, {"model": wrapped(model, live)}).assert_consumed()
        assert_same(tensors, expected, f"{stored} into {live}")


def test_a_child_called_module_is_no_wrapper(file):
    saved, live = (torch.optim.swa_utils.AveragedModel(normed(seed)) for seed in (0, 1))
    torch.save(nn.DataParallel(saved).state_dict(), file)
    tk.restore(file, live)
    assert_same(live.state_dict(), saved.state_dict())
    torch.save(saved.state_dict(), file)
    with pytest.raises(tk.MismatchError):
        tk.restore(file, normed(1))


def test_a_wrappers_version_is_not_taken_for_its_modules(file):
    class Doubled(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata["version"] < 2:
                state[prefix + "weight"] = 2 * state[prefix + "weight"]
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    saved, live = Doubled(2, 2), Doubled(2, 2)
    torch.save(nn.DataParallel(saved).state_dict(), file)
    tk.restore(file, live)
    assert_same(live.weight, saved.weight)


# Buffers that start as None


def late():
    model = nn.Sequential(nn.Linear(1, 1), nn.Sequential(nn.Identity()))
    model[1][0].register_buffer("centre", None)
    return model


@pytest.mark.parametrize("name", ["own", "c.pt", "c.safetensors"])
@pytest.mark.parametrize("strict", [True, False])
def test_a_buffer_that_starts_as_none(tmp_path, name, strict):
    saved, live = late(), late()
    tk.save(tmp_path / f"unset-{name}", saved)
    tk.restore(tmp_path / f"unset-{name}", live, strict=strict).assert_consumed()
    assert live[1][0].centre is None
    saved[1][0].centre = torch.arange(3, dtype=torch.bfloat16)
    tk.save(tmp_path / name, saved)
    tk.restore(tmp_path / name, live, strict=strict).assert_consumed()
    assert_same(live.state_dict(), saved.state_dict())


def test_a_norm_that_tracks_no_statistics_gets_none(path):
    tk.save(path, nn.BatchNorm1d(2))
    with pytest.raises(tk.MismatchError, match="running_mean"):
        tk.restore(path, nn.BatchNorm1d(2, track_running_stats=False))


# Optimizers and schedulers


def scheduled(make, kind=torch.optim.SGD):
    torch.manual_seed(0)
    model = nn.Linear(2, 1)
    optimizer = kind(model.parameters(), lr=0.1)
    return {"model": model, "optimizer": optimizer, "schedule": make(optimizer)}


def train(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](torch.ones(2)).square().sum().backward()
        state["optimizer"].step()
        state["schedule"].step(*[1.0] * isinstance(state["schedule"], schedules.ReduceLROnPlateau))
    return state["model"].weight.tolist(), state["optimizer"].param_groups[0]["lr"]


def as_of_old(state):
    saved = copy.deepcopy({name: each.state_dict() for name, each in state.items()})
    schedule, optimizer = saved["schedule"], saved["optimizer"]
    for name in ("_is_initial", "_get_lr_called_within_step", "default_min_lr", "_scale_fn_custom"):
        schedule.pop(name, None)
    schedule["verbose"] = False
    if schedule.pop("_anneal_func_type", None):
        schedule["anneal_func"] = state["schedule"]._annealing_cos
    for group in optimizer["param_groups"]:
        for name in (
            "maximize",
            "foreach",
            "capturable",
            "differentiable",
            "fused",
            "decoupled_weight_decay",
        ):
            group.pop(name, None)
        group["params"] = [140_000_000 + number for number in group["params"]]  # They were addresses.
    optimizer["state"] = {
        140_000_000 + number: each | {"step": int(each["step"])}
        for number, each in optimizer["state"].items()
    }
    return saved


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda each: schedules.StepLR(each, 3), "Adam"),
        (lambda each: schedules.MultiStepLR(each, [2, 6]), "AdamW"),
        (lambda each: schedules.CosineAnnealingLR(each, 10), "RMSprop"),
        (lambda each: schedules.LambdaLR(each, lambda step: 0.9**step), "Adagrad"),
        (lambda each: schedules.ReduceLROnPlateau(each, patience=2), "Adamax"),
        (lambda each: schedules.OneCycleLR(each, 0.1, 20), "Adam"),
        (lambda each: schedules.CyclicLR(each, 0.01, 0.1, 3), "Adam"),
    ],
)
def test_schedulers_and_optimizers_of_earlier_releases(file, make, kind):
    saved, live = (scheduled(make, getattr(torch.optim, kind)) for _ in range(2))
    train(saved, 4)
    torch.save(as_of_old(saved), file)
    tk.restore(file, live).assert_consumed()
    assert train(live, 5) == train(saved, 5)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (lambda each: schedules.StepLR(each, 3), lambda each: schedules.ExponentialLR(each, 0.1)),
        (lambda each: schedules.ExponentialLR(each, 0.1), lambda each: schedules.StepLR(each, 3)),
        (
            lambda each: schedules.OneCycleLR(each, 0.1, 20),
            lambda each: schedules.OneCycleLR(each, 0.1, 20, anneal_strategy="linear"),
        ),
    ],
)
def test_another_old_scheduler_is_refused(file, theirs, ours):
    train(saved := scheduled(theirs, torch.optim.Adam), 1)
    torch.save(as_of_old(saved), file)
    with pytest.raises(tk.MismatchError, match="schedule"):
        tk.restore(file, scheduled(ours, torch.optim.Adam))
