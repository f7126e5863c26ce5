"""Reading what torch.save wrote."""

import argparse
import collections
import copy
import dataclasses
import enum
import json
import pickle
import random
import warnings
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path, PureWindowsPath

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, keys_of, run_python

import tensorkeep as tk
from tensorkeep.source.source import stored_in

torch = pytest.importorskip("torch")
nn = torch.nn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::UserWarning:test_format_torch")


@pytest.fixture(params=["zip", "legacy"])
def saved(request, tmp_path):
    """Saves with torch, once in each of its formats, and checks that the file converts to our own."""

    def save(state, **options):
        file = tmp_path / "state.pt"
        torch.save(state, file, _use_new_zipfile_serialization=request.param == "zip", **options)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with tk.open(file) as source:
                tk.verify(source)
                tk.save(tmp_path / "converted", source)
                assert keys_of(tmp_path / "converted") == list(source)
                tk.load(source)
        return file

    return save


def load(file):
    return tk.load(file, framework="torch")


def notes_of(file, key):
    with tk.open(file) as source:
        return stored_in(source).tree.find(key).notes


def rezip(file, change=lambda name, data: (name, data), method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file) as archive:
        members = [change(name, archive.read(name)) for name in archive.namelist()]
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, data in filter(None, members):
            archive.writestr(name, data)


class Call:
    """Pickles as a call of the function, as an older torch would have written it."""

    def __init__(self, function, *args, state=None):
        self.reduced = function, args, state

    def __reduce__(self):
        return self.reduced


def random_view(rng):
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.complex64, torch.bool])
    shape = [rng.randrange(5) if rng.random() < 0.1 else rng.randrange(1, 5) for _ in range(rng.randrange(5))]
    base = (torch.randn(200, dtype=torch.complex64 if dtype.is_complex else None) * 50).to(dtype)
    view = base.as_strided(shape, [rng.randrange(12) for _ in shape], rng.randrange(20))
    return rng.choice([view, view.conj(), view.conj().imag]) if dtype.is_complex else view


def random_tree(rng, depth=0):
    if depth == 3 or (depth and rng.random() < 0.4):
        plain = [None, True, rng.getrandbits(90), -0.0, rng.random(), "é\n", rng.randbytes(3), 1j, {1, "a"}]
        return random_view(rng) if rng.random() < 0.6 else rng.choice(plain)
    items = [random_tree(rng, depth + 1) for _ in range(rng.randrange(5))]
    cls = rng.choice([list, tuple, dict, OrderedDict])
    return cls(items if cls in (list, tuple) else zip(["a", 7, "b.c", (1, 2)], items, strict=False))


@pytest.mark.parametrize("seed", range(12))
def test_random_states_read_as_they_were_saved(saved, seed):
    torch.manual_seed(seed)
    state = [random_tree(random.Random(seed * 10 + number)) for number in range(3)]
    assert_same(load(saved(state, pickle_protocol=seed % 6)), state)


def test_every_dtype_is_described_as_a_live_tensor_is(saved, tmp_path):
    savable = {*torch.storage._new_dtypes(), *torch.storage._dtype_to_storage_type_map()}
    data = (torch.arange(32) % 2).to(torch.uint8)
    state = {str(dtype): data.clone().view(dtype) for dtype in savable if "q" not in str(dtype)}
    assert len(state) > 25
    tk.save(tmp_path / "live", state)
    with tk.open(saved(state)) as source, tk.open(tmp_path / "live") as live:
        for key, entry in live.items():
            assert source[key].spec.traits == entry.spec.traits
            assert_same(source[key].read(), entry.read())


def test_one_view_is_one_entry_and_other_views_are_their_own(saved):
    base = torch.arange(6.0).reshape(2, 3)
    with tk.open(saved({"a": base, "tied": base.detach(), "turned": base.T, "row": base[1]})) as source:
        assert list(source) == ["a", "turned", "row"]
        assert source["tied"] is source["a"]
        assert source["turned"][2].tolist() == [2, 5]


class Tagged(torch.Tensor):
    pass


def test_parameters_and_subclasses_are_tensors(saved):
    noted = nn.Parameter(torch.ones(2), requires_grad=False)
    noted.note = "text"
    state = [
        nn.Parameter(torch.ones(1)),
        noted,
        torch.ones(3).as_subclass(Tagged),
        torch.ones(4).requires_grad_(),
    ]
    loaded = load(saved(state))
    assert [type(each) for each in loaded] == [nn.Parameter, nn.Parameter, torch.Tensor, torch.Tensor]
    assert [each.requires_grad for each in loaded] == [True, False, False, True]
    assert [each.sum().item() for each in loaded] == [1, 2, 3, 4]


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_the_forms_of_older_releases_and_other_devices(saved):
    values = torch.tensor([1.0, 2.0, 3.0])
    view = (values.storage(), 1, (2,), (1,))
    state = {
        "v1": Call(torch._utils._rebuild_tensor, *view),
        "class": Call(torch.FloatTensor, state=view),
        "variable": Call(nn.Parameter, state=(values[1:], None, None, True, False)),
        "parameter": Call(nn.Parameter, values[1:], True),
        "type": Call(torch._tensor._rebuild_from_type, torch._utils._rebuild_tensor, Tagged, view, {}),
        "cpu": Call(
            torch._utils._rebuild_device_tensor_from_cpu_tensor, values[1:], torch.float, "xla:0", False
        ),
        "numpy": Call(
            torch._utils._rebuild_device_tensor_from_numpy, np.float32([2, 3]), torch.bfloat16, "xla:0", False
        ),
    }
    with tk.open(saved(state)) as source:
        assert {key: source[key].read().tolist() for key in state} == {key: [2, 3] for key in state}
        assert source["numpy"].dtype == ml_dtypes.bfloat16
        assert source["numpy"].spec.traits == {"framework": "torch", "device": "xla"}


def test_a_meta_tensor_is_never_taken_for_values(saved):
    file = saved({"w": torch.empty(2, 3, device="meta")})
    assert load(file) == {"w": {"device": "meta", "dtype": torch.float32, "shape": (2, 3)}}
    with pytest.raises(tk.MismatchError, match="'w'"):
        tk.restore(file, {"w": torch.zeros(2, 3)})


def compound_tensors(scale=1.0):
    dense = torch.tensor([[0, 1.0, 0, 2], [3, 0, 0, 0]]) * scale
    return {
        "coo": dense.to_sparse(),
        "uncoalesced": torch.sparse_coo_tensor([[1, 1, 0]], [scale, 2.0, 3.0], (2,)),
        "csr": dense.to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
        "bsr": dense.to_sparse_bsr((1, 2)),
        "qint8": torch.quantize_per_tensor(dense, 0.1 * scale, 3, torch.qint8).t(),
        "qint32": torch.quantize_per_tensor(dense, 0.1, 3, torch.qint32),
        "channels": torch.quantize_per_channel(
            dense, torch.tensor([0.1, 0.2]), torch.tensor([1, 2]), 0, torch.quint8
        ),
    }


def test_sparse_and_quantized_tensors_load_and_restore(saved):
    state, live = compound_tensors(), compound_tensors(2.0)
    file = saved(state)
    assert_same(load(file), state)
    tk.restore(file, live)
    assert_same(live, state)
    assert not live["uncoalesced"].is_coalesced()


def test_packed_quantized_values(saved):
    state = torch.quantize_per_tensor(torch.arange(8.0).reshape(2, 4), 1.0, 0, torch.quint4x2)
    assert_same(load(saved({"q": state}))["q"].int_repr(), state.int_repr())


@pytest.mark.parametrize("protocol", range(6))
def test_plain_values_keep_their_types(saved, protocol):
    state = {
        "scalars": [
            None,
            True,
            0,
            -1,
            2**31,
            -(2**200),
            0.1,
            float("inf"),
            "",
            "\\\n\ud800",
            b"",
            b"\xff",
            1j,
        ],
        "paths": (Path("a/b"), PureWindowsPath("c:/d")),
        "sets": [set(), {1, (2, "a")}, frozenset({b"x"})],
        "mappings": [
            Counter({3: 2}),
            OrderedDict(b=1, a=2),
            defaultdict(int, a=1),
            {(1, None): 2.0, None: {}},
        ],
        "deque": deque([1, [2]], 5),
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 1), torch.sparse_coo],
        "numpy": [
            np.float64(0.1),
            np.int8(-3),
            np.True_,
            np.str_("é"),
            np.bytes_(b""),
            np.datetime64(5, "ms"),
        ],
        "more": [np.dtype(">i2"), ml_dtypes.bfloat16(1.5), {np.int64(1): 2}],
    }
    loaded = load(saved(state, pickle_protocol=protocol))
    assert_same(loaded, state)
    assert (loaded["deque"].maxlen, loaded["mappings"][2].default_factory) == (5, int)


@pytest.mark.parametrize("protocol", [2, 5])
def test_bytearrays_ranges_and_slices(saved, protocol):
    state = [bytearray(b"ab"), range(1, 5), slice(None, 2)]
    assert_same(load(saved(state, pickle_protocol=protocol)), [b"ab", *state[1:]])


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_numpy_arrays_are_tensors(saved, protocol):
    cube = np.arange(24.0).reshape(2, 3, 4)
    state = {
        "cube": cube,
        "fortran": cube.T,
        "turned": cube.transpose(1, 0, 2),
        "big": cube.astype(">i4"),
        "scalar": np.array(3),
        "empty": np.zeros((0, 2), "f2"),
        "bfloat16": cube.astype(ml_dtypes.bfloat16),
        "records": np.array([(1, [2, 3], "ab")], [("a", ">i2"), ("b", "f4", (2,)), ("c", "U2")]),
        "times": np.array([1, 2], "m8[10s]"),
        "text": np.array([["a", "é"], ["b", "c"]], object).T,
        "bytes": np.array([b"a", b""], object),
    }
    file = saved(state, pickle_protocol=protocol)
    assert_same(tk.load(file), state)
    with tk.open(file) as source:
        assert all(source[key].is_tensor for key in state)


def test_an_array_of_objects_is_data(saved):
    objects = np.array([None, 1, None], object)
    objects[0] = torch.ones(2)
    assert_same(load(saved(objects)), {"shape": (3,), "items": [torch.ones(2), 1, None]})


def test_shared_containers_and_cycles_stay_shared(saved):
    numbers, ring = [1, 2], {"t": torch.ones(1)}
    ring["again"] = (ring,)
    loaded = load(saved({"a": numbers, "b": numbers, "ring": ring}))
    assert loaded["a"] is loaded["b"]
    assert loaded["ring"]["again"][0] is loaded["ring"]


def test_two_values_with_one_key_are_both_kept(saved):
    file = saved({1: "int", "1": "str", "a": {"b": 1}, "a/b": 2})
    with pytest.warns(UserWarning, match="one key"):
        assert load(file) == {1: "int", "1#2": "str", "a": {"b": 1}, "a/b#3": 2}


class Color(enum.Enum):
    RED = 3


class Options(dict):
    pass


class History(list):
    pass


class Slotted:
    __slots__ = ("__dict__", "slot")


class Packed:
    def __getstate__(self):
        return [torch.ones(1), 2]


@dataclasses.dataclass(frozen=True)
class Record:
    weight: object


Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize("protocol", [2, 4])
def test_unknown_classes_become_data(saved, protocol):
    one = torch.ones(1)
    options, slotted = Options(w=one), Slotted()
    options.extra, slotted.slot, slotted.other = 5, one, 6
    cases = {
        "Namespace": (argparse.Namespace(lr=0.1, w=one), {"lr": 0.1, "w": one}),
        "Options": (options, {"w": one, "extra": 5}),
        "History": (History([one, 2]), [one, 2]),
        "Slotted": (slotted, {"other": 6, "slot": one}),
        "Packed": (Packed(), {"state": [one, 2]}),
        "Record": (Record(one), {"weight": one}),
        "Pair": (Pair(one, 2), (one, 2)),
        "Color": (Color.RED, (3,)),
        "dumps": (json.dumps, {"name": "json:dumps"}),
        "loads": (Call(json.loads, one, state={"a": 1}), {"a": 1, "args": (one,)}),
        "set": ({one}, [one]),
    }
    file = saved({name: case[0] for name, case in cases.items()}, pickle_protocol=protocol)
    assert_same(load(file), {name: case[1] for name, case in cases.items()})
    for name in cases:
        assert list(notes := notes_of(file, name)) == ["class"]
        assert notes["class"].endswith(f":{name}")


def test_keys_of_unknown_classes(saved):
    one = torch.ones(1)
    loaded = load(saved({Color.RED: 1, nn.ReLU: 2, one: 3}))
    wanted = {"Color(3)": 1, "torch.nn.modules.activation:ReLU": 2, "#2": {"key": one, "value": 3}}
    assert_same(loaded, wanted)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 4))
        self.head = nn.Linear(4, 4, bias=False)
        self.head.weight = self.body[0].weight
        self.register_buffer("scale", torch.rand(()))
        self.register_buffer("scratch", torch.zeros(1), persistent=False)

    def forward(self, x):
        return self.head(self.body(x)) * self.scale


class Run:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model = Net()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 5])
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.scaler.scale(self.model(torch.randn(8, 4)).square().mean()).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.scheduler.step()
        return copy.deepcopy({name: part.state_dict() for name, part in vars(self).items()})


def test_training_goes_on_exactly(saved):
    first, second = Run(0), Run(1)
    file = saved({**first.train(3), "epoch": 3, "rng": torch.get_rng_state()})
    wanted = first.train(4)
    state = {**vars(second), "epoch": 0, "rng": torch.get_rng_state()}
    tk.restore(file, state)
    torch.set_rng_state(state["rng"])
    assert state["epoch"] == 3
    assert_same(second.train(4), wanted)


def test_training_goes_on_from_the_layout_of_lightning(saved):
    first, second = Run(0), Run(1)
    parts = first.train(3)
    layout = {"optimizer_states": [parts["optimizer"]], "lr_schedulers": [parts["scheduler"]]}
    file = saved({"state_dict": parts["model"], **layout, "scaler": parts["scaler"], "hparams": Options(a=1)})
    live = {"optimizer_states": [second.optimizer], "lr_schedulers": [second.scheduler]}
    tk.restore(file, {"state_dict": second.model, **live, "scaler": second.scaler}, skip="hparams")
    results = [(torch.manual_seed(5), run.train(4))[1] for run in (first, second)]
    assert_same(*results)


def test_a_state_dict_keeps_its_module_versions(saved):
    state = Net().state_dict()
    assert load(saved(state))._metadata == state._metadata


@pytest.mark.parametrize("protocol", [1, 2])
def test_a_whole_module_is_its_state_dict(saved, protocol):
    model, live = Net(), Net()
    file = saved(model, pickle_protocol=protocol)
    assert_same(load(file), dict(model.state_dict()))
    assert notes_of(file, "")["role"] == "module"
    tk.restore(file, live)
    assert_same(live.state_dict(), model.state_dict())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_weights_of_a_whole_quantized_module_are_reachable(saved):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 3)))
    with tk.open(saved(model)) as source:
        (key,) = (key for key in source if key.endswith("integers"))
        assert_same(source[key].read(), model[0].weight().int_repr().numpy())


def test_a_whole_optimizer_restores_beside_its_module(saved):
    first, second = Run(0), Run(1)
    first.train(2)
    file = saved({"model": first.model, "optimizer": first.optimizer})
    with tk.open(file) as source:
        assert source["optimizer/params/1"] is source["model/body.0.bias"]
    tk.restore(file, {"model": second.model, "optimizer": second.optimizer})
    assert_same(second.optimizer.state_dict(), first.optimizer.state_dict())


def test_a_generator_restores(saved):
    generator, live = torch.Generator().manual_seed(4), torch.Generator()
    tk.restore(saved({"g": generator}), {"g": live})
    assert_same(torch.rand(3, generator=live), torch.rand(3, generator=generator))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_gives_its_state_dict_unless_it_is_frozen(path):
    scripted = torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval())
    torch.jit.save(scripted, path)
    assert_same(load(path), dict(scripted.state_dict()))
    torch.jit.save(torch.jit.freeze(scripted), path)
    with pytest.raises(tk.UnsupportedError, match="frozen"):
        tk.open(path)


def test_a_zip_that_was_deflated_under_another_folder(path):
    state = {"w": torch.randn(300, 300).T, "n": 1}
    torch.save(state, path)

    def move(name, data):
        return None if name.endswith("byteorder") else (f"other/place/{name.partition('/')[2]}", data)

    rezip(path, move, zipfile.ZIP_DEFLATED)
    assert_same(load(path), state)


@pytest.mark.parametrize(
    ("dtype", "width"), [("float32", 4), ("bfloat16", 2), ("complex64", 4), ("uint16", 2)]
)
def test_a_file_from_a_big_endian_machine(path, dtype, width):
    state = {"w": torch.arange(6.0).to(getattr(torch, dtype)).reshape(2, 3).T}
    torch.save(state, path)

    def swap(name, data):
        if name.endswith("data/0"):
            return name, np.frombuffer(data, f"u{width}").byteswap().tobytes()
        return name, b"big" if name.endswith("byteorder") else data

    rezip(path, swap)
    assert_same(load(path), state)


def test_a_legacy_file_of_python_2_with_a_view_of_a_storage(path):
    header = [0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}]
    storage = b"(U\x07storagectorch.cuda\nFloatStorage\nU\x011U\x06cuda:3K\x04(U\x012K\x01K\x03ttQ"
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"K\x01(L2L\nt(K\x01ttR"
    dtype = b"cnumpy\ndtype\n(U\x02u1K\x00K\x01tR(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(K\x00tU\x01btR(K\x01(K\x02t"
    array += dtype + b"\x89U\x02\xc3\xa9tb"
    pairs = b"(S'w\\x21'\n" + tensor + b"l(U\x01a" + array + b"l"
    body = b"\x80\x02ccollections\nOrderedDict\n((" + pairs + b"ltR."
    data = (4).to_bytes(8, "little") + np.float32([1, 2, 3, 4]).tobytes()
    path.write_bytes(
        b"".join(pickle.dumps(each, 2) for each in header) + body + pickle.dumps(["1"], 2) + data
    )
    assert_same(tk.load(path), OrderedDict([("w!", np.float32([3, 4])), ("a", np.uint8([0xC3, 0xA9]))]))


def test_shards_of_a_hugging_face_folder(path):
    model, live = Net(), Net()
    homes = {name: f"pytorch_model-0000{1 + n % 2}-of-00002.bin" for n, name in enumerate(model.state_dict())}
    path.mkdir()
    for shard in set(homes.values()):
        torch.save(
            {name: value for name, value in model.state_dict().items() if homes[name] == shard}, path / shard
        )
    (path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    tk.restore(path, live)
    assert_same(live.state_dict(), model.state_dict())


@pytest.mark.processes
def test_reading_and_writing_import_no_torch(tmp_path):
    torch.save({"model": Net(), "sparse": torch.eye(2).to_sparse()}, tmp_path / "in.pt")
    code = """
        import sys, tensorkeep as tk
        with tk.open(sys.argv[1]) as source:
            tk.load(source)
            tk.save(sys.argv[2], source)
        print("torch" in sys.modules)
    """
    assert run_python(code, tmp_path / "in.pt", tmp_path / "out.pt").stdout.strip() == "False"
    Net().load_state_dict(torch.load(tmp_path / "out.pt", weights_only=True)["model"])
