"""`ema()` gives each weight its own average from the nameless list of an `EMAModel`, or raises."""

import random

import pytest
import tiny_models  # noqa: F401  # It keeps the libraries offline.

import tensorkeep as tk
from tensorkeep.cli import main

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")  # diffusers imports it.
EMAModel = pytest.importorskip("diffusers.training_utils").EMAModel
nn = torch.nn

pytestmark = pytest.mark.on_host


def random_model(seed):
    """Returns a model whose parameters, buffers and ties have only two shapes between them."""
    draw, layers = random.Random(seed), []
    torch.manual_seed(seed)
    for _ in range(6):
        layer = draw.choice([nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2)])
        if draw.random() < 0.4:
            layer.register_buffer("table", torch.randn(2, 2))
        if layers and draw.random() < 0.3:
            layer.bias = draw.choice(layers).bias
        layers.append(layer.requires_grad_(draw.random() < 0.6))
    return nn.Sequential(*layers, nn.Linear(2, 2))


def averaged(parameters):
    ema = EMAModel(parameters)
    for shadow in ema.shadow_params:
        shadow.normal_()
    return ema


@pytest.mark.parametrize("only_trained", [False, True])
def test_each_weight_gets_its_own_average(tmp_path, only_trained):
    for seed in range(12):
        model, fresh = random_model(seed), random_model(seed)
        parameters = [each for each in model.parameters() if each.requires_grad or not only_trained]
        tk.save(tmp_path / "c", {"net": model, "ema": (ema := averaged(parameters))})
        prefixes = [[], ["ema", "net"], ["ema/shadow_params", "net"]][seed % 3]
        convert = ["convert", str(tmp_path / "c"), str(tmp_path / "w.pt"), "--ema", *prefixes]
        assert main([*convert, "--select", "net"]) == 0
        tk.restore(tmp_path / "w.pt", fresh)
        ema.copy_to(parameters)
        torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_torch_file_is_right_or_refused(tmp_path):
    outcomes = set()
    for seed in range(12):
        model, fresh = random_model(seed), random_model(seed)
        ema = averaged(model.parameters())
        torch.save({"net": model.state_dict(), "ema": ema.state_dict()}, tmp_path / "c.pt")
        ema.copy_to(model.parameters())
        try:
            tk.restore(tk.open(tmp_path / "c.pt").ema("ema", "net").select("net"), fresh)
        except tk.MismatchError as error:
            outcomes.add("refused" if "may belong to" in str(error) else str(error))
        else:
            torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)
            outcomes.add("right")
    assert outcomes == {"right", "refused"}


def test_averages_whose_weights_are_in_doubt_are_refused(path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    state = {"a": model, "b": nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), "c": nn.Linear(3, 3)}
    state |= {"sorted": dict(sorted(model.state_dict().items())), "ema": averaged(model.parameters())}
    tk.save(path, state)
    for weights, reason in [(None, "fit 'a'.*'b'"), ("c", "shapes are not"), ("sorted", "order")]:
        with pytest.raises(tk.MismatchError, match=reason):
            tk.open(path).ema("ema", weights)
