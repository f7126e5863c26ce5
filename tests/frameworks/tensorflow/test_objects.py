"""Modules, checkpoints, tables and iterators, in our format and in exchange with TensorFlow."""

# ruff: noqa: F811
import collections

import numpy as np
import pytest
from helpers import auto, keys_of
from tensorflow_transports import transport  # noqa: F401
from tensorflow_trials import random_program

import tensorkeep as tk

tf = pytest.importorskip("tensorflow")

Pair = collections.namedtuple("Pair", "left right")


def module(**attributes):
    made = tf.Module()
    for name, value in attributes.items():
        setattr(made, name, value)
    return made


def nested(value):
    def variable():
        return tf.Variable(value)

    return module(
        layers=[module(w=variable()), module(), module(w=variable())],
        gaps=[1, variable(), tf.nn.relu],
        table={"a/b.c": variable(), "size": 3},
        pair=Pair(variable(), (variable(),)),
        sizes=[1, 2],
        rate=value,
        step=tf.function(abs),
        data=tf.data.Dataset.range(3),
    )


def values(holder):
    return [each.numpy().tolist() for each in holder.variables]


def test_keys_are_attribute_paths_and_python_values_are_left_alone(path):
    saved = nested(1.0)
    assert {each.name for each in saved.variables} == {"Variable:0"}
    tk.save(path, saved)
    assert keys_of(path) == ["layers/0/w", "layers/2/w", "gaps/1", "table/a/b.c", "pair/left", "pair/right/0"]
    tk.restore(path, fresh := nested(0.0))
    assert (values(fresh), fresh.rate) == ([1] * 6, 0)
    assert tk.load(path)["layers"] == [{"w": 1}, {}, {"w": 1}]


def test_containers_go_both_ways(transport):
    transport(tf.train.Checkpoint(net=nested(1.0)), fresh := tf.train.Checkpoint(net=nested(0.0)))
    assert values(fresh.net) == [1] * 6


def test_random_graphs_with_ties_and_cycles_go_both_ways(transport):
    holder = tf.__internal__.tracking.AutoTrackable
    for seed in range(15):
        saved, expected = random_program(seed, holder, tf.Variable)
        fresh, found = random_program(seed, holder, lambda each: tf.Variable(np.zeros_like(each)))
        transport(tf.train.Checkpoint(**saved), tf.train.Checkpoint(**fresh))
        assert [each.numpy().tobytes() for each in found] == [each.numpy().tobytes() for each in expected], (
            seed
        )


def test_a_checkpoint_may_stand_for_its_root(transport):
    def program(value):
        return tf.train.Checkpoint(module(w=tf.Variable(value)), step=tf.Variable(value))

    transport(program(1.0), fresh := program(0.0))
    assert (fresh.root.w.numpy(), fresh.step.numpy()) == (1, 1)
    transport(tf.train.Checkpoint(tf.Variable(2.0)), tf.train.Checkpoint(variable := tf.Variable(1.0)))
    assert variable.numpy() == 2


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("is_rooted", [False, True])
def test_the_save_counter_is_restored_and_never_missing(tmp_path, strict, is_rooted):
    def program():
        return (
            tf.train.Checkpoint(module(w=tf.Variable(1.0)))
            if is_rooted
            else tf.train.Checkpoint(w=tf.Variable(1.0))
        )

    saved, fresh = program(), program()
    without = saved.write(str(tmp_path / "without"))
    prefixes = [saved.save(str(tmp_path / "ckpt")) for _ in range(2)]
    tk.restore(prefixes[1], fresh, strict=strict).assert_consumed()
    tk.restore(without, fresh, strict=strict).assert_consumed()
    assert fresh.save(str(tmp_path / "ckpt")).endswith("ckpt-3")


def test_an_export_without_a_counter_suits_both_read_and_restore(tmp_path):
    tk.save(prefix := str(tmp_path / "ckpt"), {"net": module(w=tf.Variable(1.0))}, format="tensorflow")
    for method in ("read", "restore"):
        fresh = tf.train.Checkpoint(net=module(w=tf.Variable(0.0)))
        getattr(fresh, method)(prefix).assert_consumed()
        assert values(fresh.net) == [1]
        assert fresh.save(prefix).endswith("ckpt-1")


def test_a_saved_model_restores_into_its_module_and_its_loaded_twin(tmp_path):
    tf.saved_model.save(module(w=tf.Variable(1.0)), str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    loaded.w.assign(0.0)
    for fresh in (module(w=tf.Variable(0.0)), loaded):
        tk.restore(tmp_path, fresh)
        assert fresh.w.numpy() == 1


def test_a_generator_goes_on(transport):
    saved, fresh = (tf.train.Checkpoint(rng=tf.random.Generator.from_seed(seed)) for seed in (1, 2))
    saved.rng.normal([5])
    transport(saved, fresh)
    assert fresh.rng.normal([3]).numpy().tolist() == saved.rng.normal([3]).numpy().tolist()


def tables(width=2):
    kinds, default = tf.lookup.experimental, [0.0] * width
    return tf.train.Checkpoint(
        words=kinds.MutableHashTable(tf.string, tf.float32, default),
        dense=kinds.DenseHashTable(tf.int64, tf.float32, default, -1, -2, initial_num_buckets=4),
        static=tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1]), -1),
    )


@pytest.mark.parametrize("count", [0, 20])
def test_tables_get_just_the_stored_items(transport, count):
    saved, fresh = tables(), tables()
    numbers, rows = tf.range(count, dtype=tf.int64), tf.random.stateless_normal((count, 2), (1, 2))
    saved.words.insert(tf.as_string(numbers), rows)
    saved.dense.insert(numbers, rows)
    fresh.words.insert(["stale"], [[1.0, 1.0]])
    transport(saved, fresh)
    assert (fresh.words.size(), fresh.dense.size()) == (count, count)
    for found in (fresh.words.lookup(tf.as_string(numbers)), fresh.dense.lookup(numbers)):
        assert found.numpy().tolist() == rows.numpy().tolist()


def test_a_table_is_never_restored_in_part(path):
    tk.save(path, tables())
    with pytest.raises(tk.MismatchError, match=r"'words/table-values': float32\[0, 2\] is stored"):
        tk.restore(path, tables(width=3))
    with pytest.raises(tk.MismatchError, match="without 'table-values'"):
        tk.restore(path, tables(), skip="values")
    with pytest.raises(tk.UnsupportedError, match="HashTable, which cannot be copied"):
        tk.load(path, like=tables())


@pytest.mark.parametrize("make", [iter, tf.data.Dataset.as_numpy_iterator])
@pytest.mark.parametrize("done", [0, 4, 14])
def test_an_iterator_goes_on(transport, make, done):
    def program():
        data = tf.data.Dataset.range(20).shuffle(8, seed=1).repeat(2).batch(3).prefetch(2)
        return tf.train.Checkpoint(batches=make(data))

    saved, fresh = program(), program()
    for _ in range(done):
        next(saved.batches)
    transport(saved, fresh)
    rest = [np.asarray(each).tolist() for each in saved.batches]
    assert (len(rest), [np.asarray(each).tolist() for each in fresh.batches]) == (14 - done, rest)


def test_an_iterator_that_tensorflow_cannot_save_or_restore_is_named(path):
    noisy = iter(tf.data.Dataset.range(3).map(lambda number: tf.random.normal([])))
    with pytest.raises(tk.UnsupportedError, match=r"(?s)'data'.*stateless operations"):
        tk.save(path, {"data": noisy})
    tk.save(path, {"data": iter(tf.data.Dataset.range(3))})
    assert tk.open(path)["data/ITERATOR_STATE"].spec.traits["element"] == "tf.variant"
    with pytest.raises(tk.CheckpointError, match="at 'data' refused"):
        tk.restore(path, {"data": iter(tf.data.Dataset.range(3).shuffle(2))})


class Text(tf.train.experimental.PythonState):
    def __init__(self, text):
        self.text = text

    def serialize(self):
        return self.text

    def deserialize(self, text):
        self.text = text.decode()


class Packed(tf.Module):
    def __init__(self, items):
        self.items = tuple(items)
        self.scale = tf.Variable(len(items))

    def _serialize_to_tensors(self):
        return {"packed": tf.constant(self.items)}

    def _restore_from_tensors(self, tensors):
        self.items = tuple(tensors["packed"].numpy())


class Older(tf.Module):
    def __init__(self, value):
        self.value = value

    def _gather_saveables_for_checkpoint(self):
        def saveable(name):
            from tensorflow.python.training.saving.saveable_object import SaveableObject, SaveSpec

            made = SaveableObject(None, [SaveSpec(tf.constant(self.value), "", f"{name}-only")], name)
            made.restore = lambda restored_tensors, restored_shapes: setattr(
                self, "value", int(restored_tensors[0])
            )
            return made

        return {"number": saveable}


def test_objects_that_save_themselves(transport):
    saved = tf.train.Checkpoint(text=Text("época 3"), packed=Packed([1, 2, 3]), older=Older(5))
    transport(saved, fresh := tf.train.Checkpoint(text=Text(""), packed=Packed([0]), older=Older(0)))
    assert (fresh.text.text, fresh.packed.items, fresh.packed.scale.numpy()) == ("época 3", (1, 2, 3), 3)
    assert fresh.older.value == 5


def test_what_appears_later_is_filled_once_by_run_restore_ops(path):
    tk.save(path, module(a=tf.Variable(1.0), late=[module(b=tf.Variable(2.0))], text=Text("x")))
    status = tk.restore(path, fresh := module(a=tf.Variable(0.0), late=[]), strict=False)
    assert status.unused == ["late/0/b", "text/py_state"]
    fresh.a.assign(5.0)
    fresh.late.append(module(b=tf.Variable(0.0)))
    fresh.text = Text("")
    status.run_restore_ops().assert_consumed()
    assert (values(fresh), fresh.text.text) == ([5, 2], "x")
    fresh.text.text = "mine"
    status.run_restore_ops().assert_consumed()
    assert fresh.text.text == "mine"


def test_a_module_that_is_attached_to_a_checkpoint_is_filled_at_once(tmp_path):
    root = tk.Checkpoint()
    status = root.restore(tf.train.Checkpoint(net=nested(1.0)).save(str(tmp_path / "ckpt")))
    root.net = nested(0.0)
    assert values(root.net) == [1] * 6
    status.assert_consumed()


def test_a_module_stores_our_trackables_and_registered_types(path):
    class Box:
        value = 0

    class Both(tk.AutoTrackable, tf.Module):
        def __init__(self, value):
            self.w = tf.Variable(value)
            self.arrays = [np.full(1, value), tf.Variable(value)]

    def program(value):
        box = Box()
        box.value = value
        return module(
            ours=auto(a=np.full(1, value)), mixed=[auto(a=np.full(1, value)), box], both=Both(value), box=box
        )

    tk.register_type(Box, lambda box: box.value, lambda box, value: setattr(box, "value", value))
    tk.save(path, program(1.0))
    assert sorted(keys_of(path)) == [
        "both/arrays/0",
        "both/arrays/1",
        "both/w",
        "mixed/0/a",
        "mixed/1/state",
        "ours/a",
    ]
    tk.restore(path, fresh := program(0.0))
    assert [fresh.ours.a, fresh.mixed[0].a, fresh.box.value, fresh.both.w, *fresh.both.arrays] == [1] * 6


def test_a_list_of_a_module_is_an_ordinary_one_in_a_state(path):
    def state(net):
        return {"net": net, "gaps": net.gaps, "table": net.table, "pair": net.pair}

    def program(value):
        return module(gaps=[value, tf.Variable(value)], table={"size": value}, pair=(tf.Variable(value),))

    tk.save(path, state(program(1.0)))
    tk.restore(path, state(fresh := program(0.0)))
    assert (fresh.gaps[0], fresh.table["size"], values(fresh)) == (1, 1, [1, 1])


def test_a_long_chain(path):
    def chain(value):
        links = [module(w=tf.Variable(value))]
        for _ in range(400):
            links.append(module(next=links[-1]))
        return links

    tk.save(path, chain(1.0)[-1])
    tk.restore(path, (links := chain(0.0))[-1])
    assert links[0].w.numpy() == 1


def test_load_like_copies_a_module_with_its_ties(path):
    def program(value):
        shared = tf.Variable(value)
        return tf.train.Checkpoint(net=module(a=shared, b=[shared]))

    tk.save(path, program(1.0))
    loaded = tk.load(path, like := program(0.0))
    assert (values(loaded.net), values(like.net), loaded.net.a is loaded.net.b[0]) == ([1], [0], True)
    loaded = tk.load(path, like := tf.train.Checkpoint(program(0.0)))
    assert (values(loaded.root.net), values(like.root.net)) == ([1], [0])


def test_an_object_of_a_tensorflow_saver_is_refused(path):
    from tensorflow.python.saved_model import registration

    class Special(tf.Module):
        pass

    registration.register_checkpoint_saver("Tests", "Special", lambda obj: type(obj) is Special, print, print)
    with pytest.raises(tk.UnsupportedError, match=r"'net/part'.*register_saver"):
        tk.save(path, {"net": module(part=Special())})


def test_a_sharded_variable_is_one_tensor(transport):
    def program(*parts):
        return tf.train.Checkpoint(
            table=tf.__internal__.distribute.ShardedVariable(list(map(tf.Variable, parts)))
        )

    transport(program([1.0, 2.0], [3.0]), fresh := program([0.0], [0.0, 0.0]))
    assert values(fresh.table) == [[1], [2, 3]]


def test_the_advice_for_a_dataset_and_for_a_generator_works(path):
    def dataset():
        return tf.data.Dataset.from_generator(lambda: range(5), output_signature=tf.TensorSpec((), "int32"))

    with pytest.raises(tk.UnsupportedError, match=r"iter\(dataset\)"):
        tk.save(path, {"data": dataset()})
    with pytest.raises(tk.UnsupportedError, match=r"tk.ResumableLoader\(dataset\)"):
        tk.save(path, {"data": iter(dataset())})
    batches = iter(loader := tk.ResumableLoader(dataset()))
    next(batches), next(batches)
    tk.save(path, {"data": loader})
    tk.restore(path, {"data": (fresh := tk.ResumableLoader(dataset()))})
    assert list(map(int, fresh)) == [2, 3, 4]
