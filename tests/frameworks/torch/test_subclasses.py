"""Tensor subclasses come back through `__tensor_flatten__`, wherever they are in a state."""

import json
import sys

import pytest
from helpers import ROOT, assert_same, auto, keys_of, rewrite_manifest, seeded_normal

import tensorkeep as tk

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.on_host

from subclasses import Rounding, Scaled, ScaledMomentum, Scheme, parts_of  # noqa: E402


def scaled(seed, *shape, **options):
    return Scaled.of(seeded_normal(*shape or (4, 6), seed=seed), **options)


def layer(seed, **options):
    model = nn.Sequential(nn.Module(), nn.BatchNorm1d(2))  # The norm makes a restore use torch's own load.
    model[0].weight = nn.Parameter(scaled(seed, **options), requires_grad=False)
    model[0].register_buffer("table", scaled(seed + 10, nested=True))
    return model


def write(kind, folder, state):
    if kind == "torch":
        torch.save(
            {name: getattr(each, "state_dict", lambda e=each: e)() for name, each in state.items()},
            folder / "c.pt",
        )
        return folder / "c.pt"
    tk.save(folder / "c", state)
    return folder / "c"


@pytest.mark.parametrize("kind", ["own", "torch"])
@pytest.mark.parametrize("how", ["strict", "deferred", "warm"])
def test_they_are_filled_in_place(tmp_path, kind, how):
    saved, live = ({"model": layer(seed), "bare": scaled(seed, nested=True)} for seed in (0, 1))
    path, weight, bare = write(kind, tmp_path, saved), live["model"][0].weight, live["bare"]
    status = tk.warm_start(path, live) if how == "warm" else tk.restore(path, live, strict=how == "strict")
    status.assert_consumed()
    assert live["model"][0].weight is weight
    assert live["bare"] is bare
    assert_same(parts_of(live["model"].state_dict()), parts_of(saved["model"].state_dict()))
    assert_same(bare.plain(), saved["bare"].plain())


def test_one_may_be_the_whole_state_or_be_attached_later(path):
    tk.save(path, saved := scaled(0))
    assert keys_of(path) == ["codes", "scale", "__tensor__"]
    tk.restore(path, live := scaled(1))
    assert_same(live.plain(), saved.plain())
    tk.save(path, auto(late=saved))
    status = tk.restore(path, holder := auto(), strict=False)
    holder.late = scaled(2)
    status.assert_consumed()
    assert_same(holder.late.plain(), saved.plain())


def test_load_gives_the_parts_or_a_copy_of_the_template(path):
    tk.save(path, saved := layer(0))
    assert_same(tk.load(path, framework="torch")["0"]["weight"]["codes"], saved[0].weight.codes)
    loaded = tk.load(path, like=(like := layer(1)))
    assert isinstance(loaded[0].weight, nn.Parameter)
    assert_same(parts_of(loaded.state_dict()), parts_of(saved.state_dict()))
    assert_same(parts_of(like.state_dict()), parts_of(layer(1).state_dict()))


def test_a_meta_model_gets_memory(path):
    tk.save(path, saved := layer(0))
    live = layer(1)
    empty = Scaled(live[0].weight.codes.to("meta"), live[0].weight.scale.to("meta"), Scheme())
    live[0].weight = weight = nn.Parameter(empty, requires_grad=False)
    tk.restore(path, live)
    assert live[0].weight is weight
    assert not weight.is_meta
    assert_same(weight.plain(), saved[0].weight.plain())


def test_a_tie_is_stored_once(path):
    one, live = scaled(0), scaled(1)
    tk.save(path, {"a": one, "b": one, "c": one.detach()})
    assert [key for key in keys_of(path) if key.endswith("codes")] == ["a/codes"]
    tk.restore(path, state := {"a": live, "b": scaled(2), "c": live.detach()})
    assert_same(parts_of(state), parts_of(dict.fromkeys("abc", one)))


@pytest.mark.parametrize("kind", ["own", "torch"])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: scaled(1, scheme=Scheme(63)), "levels is stored as 127, but the state has 63"),
        (lambda: scaled(1, scheme=Scheme(127, Rounding.DOWN)), "rounding is stored as nearest"),
        (lambda: scaled(1, 6, 4), r"shape is stored as \[4, 6\]"),
        (lambda: scaled(1, nested=True), "in its scale, float32.* but the state has a Scaled"),
        (lambda: torch.zeros(4, 6), "subclass is stored"),
    ],
)
def test_another_context_or_form_is_refused_and_changes_nothing(tmp_path, kind, make, message):
    path = write(kind, tmp_path, {"first": torch.ones(1), "w": scaled(0)})
    live = {"first": torch.zeros(1), "w": make()}
    before = parts_of(live)
    for restore in (tk.restore, tk.warm_start, lambda *both: tk.restore(*both, strict=False)):
        with pytest.raises(tk.MismatchError, match=message):
            restore(path, live)
        assert_same(parts_of(live), before)


def test_its_parts_are_skipped_only_together(path):
    tk.save(path, {"w": scaled(0), "n": torch.ones(1)})
    live = {"w": scaled(1), "n": torch.zeros(1)}
    with pytest.raises(tk.MismatchError, match="only be restored together"):
        tk.restore(path, live, skip="scale")
    tk.restore(path, live, skip="^w")
    assert_same(live["w"].plain(), scaled(1).plain())


def test_what_is_computed_from_the_parts_follows_them(path):
    class Cached(Scaled):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.cache = self.plain()

    saved, live = (Cached.of(seeded_normal(2, 3, seed=seed)) for seed in (0, 1))
    tk.save(path, {"w": saved})
    tk.restore(path, {"w": live})
    assert_same(live.cache, saved.cache)


def training(seed, steps):
    torch.manual_seed(seed)
    model = nn.Linear(6, 4)
    return train({"model": model, "optimizer": ScaledMomentum(model.parameters())}, steps)


def train(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](seeded_normal(3, 6, seed=0)).square().sum().backward()
        state["optimizer"].step()
    return state


@pytest.mark.parametrize("kind", ["own", "torch"])
@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("strict", [True, False])
def test_moments_come_back(tmp_path, kind, steps, strict):
    saved, live = training(0, 2), training(1, steps)
    tk.restore(write(kind, tmp_path, saved), live, strict=strict).assert_consumed()
    assert live["optimizer"].state[live["model"].weight]["moment"].scheme == Scheme(63, Rounding.DOWN)
    assert_same(train(live, 2)["model"].state_dict(), train(saved, 2)["model"].state_dict())


def test_a_new_one_is_made_only_of_a_class_that_the_program_vouches_for(path):
    tk.save(path, {"w": (saved := scaled(0, nested=True))})
    with pytest.raises(tk.MismatchError, match=r"add_safe_globals\(\[Scaled\]\)"):
        tk.restore(path, {"w": None})
    with torch.serialization.safe_globals([Scaled]):
        tk.restore(path, live := {"w": None})
        assert_same(parts_of(live["w"]), parts_of(saved))

        def rename(manifest):
            manifest.update(json.loads(json.dumps(manifest).replace("subclasses:Scaled", "this:Scaled")))

        rewrite_manifest(path, rename)
        with pytest.raises(tk.MismatchError, match="a Scaled is stored"):
            tk.restore(path, {"w": None})
    assert "this" not in sys.modules


@pytest.mark.parametrize("name", ["c.pt", "c.safetensors", "c.npz"])
def test_an_export_is_refused(tmp_path, name):
    with pytest.raises(tk.UnsupportedError, match=r"0.weight.*own format"):
        tk.save(tmp_path / name, layer(0))
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize("name", ["subclass", "subclass-pickled"])
def test_what_version_1_has_stored_comes_back(name):
    live = scaled(0, 2, 3, nested=True)
    tk.restore(ROOT / "tests" / "data" / "version-1" / name, {"weight": live})
    assert_same(parts_of(live), parts_of(Scaled.of(torch.arange(6.0).reshape(2, 3), nested=True)))
