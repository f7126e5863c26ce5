"""The quantized weights and the low-bit optimizers of torchao and bitsandbytes resume exactly."""

import pytest
from helpers import assert_same, seeded_normal

import tensorkeep as tk

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.on_host

from subclasses import parts_of  # noqa: E402


@pytest.fixture(autouse=True)
def _eager_and_quiet(caplog):
    with torch.compiler.set_stance("force_eager"):  # torchao's optimizers compile their step
        yield
    assert not [each.getMessage() for each in caplog.get_records("call") if each.name == "tensorkeep"]


def perceptron(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.Linear(128, 4))


def quantized(kind, seed, group=32):
    ao = pytest.importorskip("torchao.quantization")
    model = perceptron(seed).eval()
    if kind == "nf4":
        model[0].weight = nn.Parameter(ao.to_nf4(model[0].weight.detach(), group, 16), requires_grad=False)
        return model
    config = {
        "int8": lambda: ao.Int8WeightOnlyConfig(),
        "dynamic int8": lambda: ao.Int8DynamicActivationInt8WeightConfig(),
        "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(group)),
        "float8": lambda: ao.Float8WeightOnlyConfig(),
    }
    ao.quantize_(model, config[kind]())
    return model


def outputs(model):
    with torch.no_grad():
        return model(seeded_normal(4, 128, seed=0))


@pytest.mark.parametrize("kind", ["int8", "dynamic int8", "int4", "float8", "nf4"])
def test_torchaos_weights_come_back(path, tmp_path, kind):
    saved = quantized(kind, 0)
    tk.save(path, saved)
    torch.save(saved.state_dict(), tmp_path / "c.pt")
    for source in (path, tmp_path / "c.pt"):
        tk.restore(source, live := quantized(kind, 1)).assert_consumed()
        assert_same(outputs(live), outputs(saved))
        assert_same(outputs(tk.load(source, like=quantized(kind, 1))), outputs(saved))


@pytest.mark.parametrize(
    ("stored", "live"),
    [
        (("int8",), ("dynamic int8",)),
        (("int8",), ("float8",)),
        (("int4", 32), ("int4", 64)),
        (("nf4", 32), ("nf4", 64)),
        (("int8",), ()),
        ((), ("nf4",)),
    ],
    ids=str,
)
def test_another_quantization_is_refused(path, tmp_path, stored, live):
    saved, model = (
        quantized(how[0], seed, *how[1:]) if how else perceptron(seed)
        for seed, how in enumerate((stored, live))
    )
    tk.save(path, saved)
    torch.save(saved.state_dict(), tmp_path / "c.pt")
    before = parts_of(model.state_dict())
    for source in (path, tmp_path / "c.pt"):
        for restore in (tk.restore, tk.warm_start):
            with pytest.raises(tk.MismatchError, match="weight"):
                restore(source, model)
    assert_same(parts_of(model.state_dict()), before)


def training(name, seed, steps=0, **options):
    library, _, name = name.rpartition(".")
    model = perceptron(seed)
    optimizer = getattr(pytest.importorskip(f"{library}.optim"), name)(model.parameters(), 0.01, **options)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    return train({"model": model, "optimizer": optimizer, "schedule": schedule}, steps)


def train(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](seeded_normal(4, 128, seed=0)).square().sum().backward()
        state["optimizer"].step()
        state["schedule"].step()
    return state


def weights(state):
    return parts_of(state["model"].state_dict())


def torch_file(folder, state):
    torch.save({name: each.state_dict() for name, each in state.items()}, folder / "c.pt")
    return folder / "c.pt"


@pytest.mark.parametrize(
    "name",
    [
        "torchao.AdamW8bit",
        "torchao.Adam4bit",
        "torchao.AdamWFp8",
        "bitsandbytes.AdamW8bit",
        "bitsandbytes.Lion8bit",
    ],
)
def test_low_bit_optimizers_resume_exactly(path, tmp_path, name):
    saved = training(name, 0, 2)
    tk.save(path, saved)
    file = torch_file(tmp_path, saved)
    expected = weights(train(saved, 2))
    for source in (path, file):
        for steps in (0, 1):
            tk.restore(source, live := training(name, 1, steps)).assert_consumed()
            assert_same(weights(train(live, 2)), expected)
    assert_same(weights(train(tk.load(path, like=training(name, 1, 1)), 2)), expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [("torchao.AdamW8bit", {"block_size": 128}), ("torchao.AdamW4bit", {}), ("torch.AdamW", {})],
)
def test_moments_of_another_kind_are_refused(path, tmp_path, name, options):
    tk.save(path, saved := training("torchao.AdamW8bit", 0, 1))
    live = training(name, 1, **options)
    for source in (path, torch_file(tmp_path, saved)):
        with pytest.raises(tk.MismatchError, match="optimizer"):
            tk.restore(source, live)
    assert not live["optimizer"].state
    assert_same(weights(live), weights(training(name, 1)))


@pytest.mark.parametrize("name", ["torchao.AdamW4bit", "bitsandbytes.AdamW8bit"])
@pytest.mark.parametrize("options", [{"background": False}, {}, {"overlap": True}], ids=str)
def test_every_step_of_a_run_is_right(path, name, options):
    def state_of(seed):
        return training(name, seed) | {"base": quantized("int8", seed)}

    def seen(state):
        return parts_of(
            [weights(state), state["optimizer"].state_dict()["state"], state["base"].state_dict()]
        )

    state, expected = state_of(0), {}
    with tk.CheckpointManager(path, **options) as manager:
        for step in range(1, 5):
            train(state, 1)
            if step == 4:  # A weight that has been unchanged must not be taken for it now.
                state["base"][0].weight.qdata.data.neg_()
            expected[step] = seen(state)
            manager.save(step, state)
        train(state, 1)
    for step, values in expected.items():
        with tk.open(path, step=step) as source:
            tk.restore(source, live := state_of(1))
        assert_same(seen(live), values)
