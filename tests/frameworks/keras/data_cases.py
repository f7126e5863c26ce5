"""A resumed `fit` trains on the samples of an unbroken one. `test_backends.py` runs it on each backend."""

import random
import re
import shutil
import warnings
from contextlib import suppress
from itertools import chain, count, islice
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras_runs import needs_several_steps_an_execution

import tensorkeep as tk
from tensorkeep.integrations import KerasCallback, keras_progress
from tensorkeep.integrations.keras_feed import Feed

SIZE, BATCH, EPOCHS = 12, 3, 3
X, Y = np.eye(SIZE, dtype="float32"), np.zeros((SIZE, 1), "float32")
ANEW = "progress/batch"


class CrashError(Exception):
    pass


class Crash(keras.callbacks.Callback):
    def __init__(self, after):
        super().__init__()
        self.left = after

    def on_train_batch_begin(self, batch, logs=None):
        if not self.left:
            raise CrashError
        self.left -= 1


MODELS = {}


def new_model(steps_per_execution=1):
    """Each sample moves its own weight, by an amount that tells the step. Compiling is what takes time."""
    if steps_per_execution not in MODELS:
        model = keras.Sequential([keras.Input((SIZE,)), keras.layers.Dense(1, use_bias=False)])
        optimizer = keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.9))
        model.compile(
            optimizer, lambda _, output: output, jit_compile=False, steps_per_execution=steps_per_execution
        )
        model.fit(X, Y, verbose=0)  # or else only the first run would read a batch to build it
        MODELS[steps_per_execution] = model
    model = MODELS[steps_per_execution]
    model.set_weights([np.zeros((SIZE, 1), "float32")])
    model.optimizer.iterations.assign(0)
    return model


def seed_generators(seed):
    np.random.seed(seed)
    random.seed(seed)  # Older releases of Keras shuffle a PyDataset with this one.


def run(folder, data, *, stop=-1, seed=0, skip=None, epochs=EPOCHS, model=None):
    model = model or new_model()
    seed_generators(seed)
    options = {"shuffle": False} | data()
    with suppress(CrashError), tk.CheckpointManager(folder, every_steps=1, background=False) as manager:
        callbacks = [Crash(stop), KerasCallback(manager, skip=skip)]
        model.fit(**options, epochs=epochs, verbose=0, callbacks=callbacks)
    return model.get_weights()[0].ravel().tolist()


def copy_up_to(step, whole, folder):
    manager = tk.CheckpointManager(shutil.copytree(whole, folder))
    for later in [manager.path(each) for each in manager.steps if each > step]:
        shutil.rmtree(later)
    return folder


def samples():
    return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((X, Y))


def unseeded():
    tf = pytest.importorskip("tensorflow")
    tf.random.set_seed(None)
    return samples().shuffle(SIZE)


def generator(rng):
    while True:
        for rows in rng.permutation(SIZE).reshape(-1, BATCH):
            yield X[rows], Y[rows]


RUNS = []


def from_the_global_generator():
    """The thread of an earlier fit may still read ahead. Its process would be dead, so it must not draw."""
    RUNS.append(own := object())
    return generator(
        SimpleNamespace(permutation=lambda n: np.random.permutation(n) if RUNS[-1] is own else np.arange(n))
    )


class Indexed(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.indices = np.arange(SIZE)

    def __len__(self):
        return SIZE // BATCH

    def __getitem__(self, number):
        rows = self.indices[number * BATCH :][:BATCH]
        return X[rows], Y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.indices)


class InPlace(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.x = X.copy()

    def __len__(self):
        return SIZE // BATCH

    def __getitem__(self, number):
        return self.x[number * BATCH :][:BATCH].copy(), Y[:BATCH]

    def on_epoch_end(self):
        np.random.shuffle(self.x)


def torch_loader():
    torch = pytest.importorskip("torch")
    own = torch.Generator().manual_seed(0)
    return torch.utils.data.DataLoader(list(zip(X, Y, strict=True)), BATCH, shuffle=True, generator=own)


def shuffled_arrays():
    keras.utils.set_random_seed(0)  # Older releases of Keras shuffle them with the backend's generator.
    return {"x": X, "y": Y, "batch_size": BATCH, "shuffle": True}


DATA = {
    "tf.data": lambda: {"x": samples().shuffle(SIZE, seed=1).batch(BATCH).prefetch(2)},
    "tf.data of unknown length": lambda: {
        "x": samples().filter(lambda x, y: True).shuffle(SIZE, seed=1).batch(BATCH)
    },
    "tf.data, twice an epoch": lambda: {"x": samples().shuffle(SIZE, seed=1).repeat(2).batch(2 * BATCH)},
    "endless tf.data": lambda: {
        "x": samples().shuffle(SIZE, seed=1).repeat().batch(BATCH),
        "steps_per_epoch": 3,
    },
    "half of tf.data": lambda: {"x": samples().shuffle(SIZE, seed=1).batch(BATCH), "steps_per_epoch": 2},
    "half of arrays": lambda: shuffled_arrays() | {"steps_per_epoch": 2},
    "arrays": shuffled_arrays,
    "generator": lambda: {"x": generator(np.random.default_rng(0)), "steps_per_epoch": 3},
    "generator, global": lambda: {"x": from_the_global_generator(), "steps_per_epoch": 3},
    "PyDataset": lambda: {"x": Indexed(), "shuffle": True},
    "PyDataset in place": lambda: {"x": InPlace()},
    "DataLoader": lambda: {"x": torch_loader()},
    "half of a DataLoader": lambda: {"x": torch_loader(), "steps_per_epoch": 2},
}
if keras.backend.backend() != "tensorflow":  # where a thread reads ahead while the order is being shuffled
    DATA["half of a PyDataset"] = lambda: {"x": Indexed(), "steps_per_epoch": 2}


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Only there does a thread read ahead.")
def test_a_resume_does_not_undo_the_first_draw_of_the_thread_that_reads_ahead(tmp_path, monkeypatch):
    def data():
        return {"x": generator(np.random.default_rng(0)), "steps_per_epoch": 3}

    def decide_and_then_draw(feed, restored):
        kept = decide(feed, restored)
        draws.append(np.random.rand())
        return kept

    run(tmp_path / "whole", data)
    decide, draws = Feed._drawn_ahead, []
    monkeypatch.setattr(Feed, "_drawn_ahead", decide_and_then_draw)
    run(copy_up_to(1, tmp_path / "whole", tmp_path / "1"), data)
    assert len(draws) == 1
    assert np.random.rand() != draws[0]


@pytest.mark.parametrize("data", DATA.values(), ids=DATA)
def test_it_resumes_exactly_and_then_again(data, tmp_path):
    expected = run(tmp_path / "whole", data)
    seed_generators(0)
    with warnings.catch_warnings(record=True) as of_keras:
        warnings.simplefilter("always")
        (model := new_model()).fit(**{"shuffle": False} | data(), epochs=EPOCHS, verbose=0)
    assert model.get_weights()[0].ravel().tolist() == expected  # the callback changes nothing
    last = tk.CheckpointManager(tmp_path / "whole").latest_step
    for step in sorted({1, last // 3, last // 2, last - 2}):
        folder = copy_up_to(step, tmp_path / "whole", tmp_path / str(step))
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            for each in of_keras:  # Keras gives these without the callback too.
                warnings.filterwarnings("ignore", re.escape(str(each.message)))
            run(folder, data, stop=1)
            assert run(folder, data) == expected, f"from step {step}"


@pytest.mark.parametrize("name", ["tf.data", "generator"])
def test_several_steps_an_execution(name, tmp_path):
    needs_several_steps_an_execution()

    def data():
        return DATA[name]() | ({"steps_per_epoch": 6} if name == "generator" else {})

    expected = run(tmp_path / "whole", data, model=new_model(2))
    run(tmp_path / "run", data, model=new_model(2), stop=5)
    assert run(tmp_path / "run", data, model=new_model(2)) == expected


@pytest.mark.parametrize("name", ["tf.data", "endless tf.data", "generator"])
def test_a_finished_run_is_extended(name, tmp_path):
    run(tmp_path / "run", DATA[name], epochs=1)
    assert run(tmp_path / "run", DATA[name]) == run(tmp_path / "whole", DATA[name])


def test_a_second_fit_on_one_dataset_resumes(tmp_path):
    def program(folder, stop=-1):
        data = DATA["tf.data"]()
        run(folder, lambda: data, epochs=1)
        return run(folder, lambda: data, stop=stop)

    program(tmp_path / "run", stop=2)
    assert program(tmp_path / "run") == run(tmp_path / "whole", DATA["tf.data"])


def test_the_indices_of_a_py_dataset_need_no_seed(tmp_path):
    run(tmp_path / "run", DATA["PyDataset"], stop=6)
    assert run(tmp_path / "run", DATA["PyDataset"], seed=1) == run(tmp_path / "whole", DATA["PyDataset"])


@pytest.mark.parametrize("name", ["endless tf.data", "generator"])
def test_a_program_may_pass_over_what_was_done_itself(name, tmp_path):
    def data():
        options, done = DATA[name](), tk.CheckpointManager(tmp_path / "run").latest_step or 0
        x = options["x"]
        return options | {
            "x": (each for each in islice(x, done, None)) if name == "generator" else x.skip(done)
        }

    run(tmp_path / "run", data, stop=3)
    run(tmp_path / "run", data, stop=2)
    assert run(tmp_path / "run", data) == run(tmp_path / "whole", DATA[name])


@pytest.mark.parametrize(
    ("data", "stop"),
    [
        (lambda: {"x": unseeded().batch(BATCH)}, 6),
        (lambda: {"x": unseeded().repeat().batch(BATCH), "steps_per_epoch": 3}, 3),
    ],
)
def test_an_unseeded_shuffle_is_refused_before_anything_changes(data, stop, tmp_path):
    run(tmp_path, data, stop=stop)
    model = new_model()
    with pytest.raises(tk.MismatchError, match=f"seed=.*{ANEW}"):
        run(tmp_path, data, model=model)
    assert not model.get_weights()[0].any()
    run(tmp_path, data, skip=ANEW)
    assert tk.CheckpointManager(tmp_path).latest_step == stop + 2 * data().get("steps_per_epoch", 4)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 4}])
def test_an_unseeded_shuffle_resumes_between_passes(options, tmp_path):
    def data():
        return {"x": unseeded().repeat(-1 if options else 1).batch(BATCH), **options}

    run(tmp_path, data, stop=4)
    assert sum(run(tmp_path, data)) == pytest.approx(-sum(0.9**step for step in range(12)))


SEEDS = count(1)


@pytest.mark.parametrize(
    "data",
    [
        lambda: {"x": generator(np.random.default_rng(next(SEEDS))), "steps_per_epoch": 4},
        DATA["PyDataset in place"],
    ],
)
def test_data_in_another_order_is_refused_before_it_is_trained_on(data, tmp_path):
    run(tmp_path, data, stop=6)
    with pytest.raises(tk.MismatchError, match=f"another order.*{ANEW}"):
        run(tmp_path, data, seed=1)
    assert tk.CheckpointManager(tmp_path).latest_step == 6


def test_arrays_without_a_seed_resume_exactly_or_are_refused(tmp_path):
    def data():
        options = shuffled_arrays()
        if keras.backend.backend() == "tensorflow":
            pytest.importorskip("tensorflow").random.set_seed(None)
        return options

    expected = run(tmp_path / "whole", data)
    folder = copy_up_to(6, tmp_path / "whole", tmp_path / "run")
    if tk.load(folder)["progress"]["shuffles"] is None and keras.backend.backend() == "tensorflow":
        with pytest.raises(tk.MismatchError, match=f"set_random_seed.*{ANEW}"):
            run(folder, data)
    else:
        assert run(folder, data) == expected


def test_another_batch_size_is_refused_in_mid_epoch(tmp_path):
    run(tmp_path, lambda: {"x": X, "y": Y, "batch_size": 3}, stop=1)
    with pytest.raises(tk.MismatchError, match="4 batches are now 6"):
        run(tmp_path, lambda: {"x": X, "y": Y, "batch_size": 2})


class Noisy(Indexed):
    def __getitem__(self, number):
        x, y = super().__getitem__(number)
        return x + np.random.default_rng().random(x.shape, "float32"), y


def noisy_tf_data():
    tf = pytest.importorskip("tensorflow")
    tf.random.set_seed(None)
    return samples().shuffle(SIZE, seed=1).map(lambda x, y: (x + tf.random.uniform(()), y)).batch(BATCH)


@pytest.mark.parametrize("make", [Noisy, noisy_tf_data])
def test_other_augmentation_only_warns(make, tmp_path):
    run(tmp_path, lambda: {"x": make()}, stop=6)
    with pytest.warns(UserWarning, match="augmentation will differ"):
        run(tmp_path, lambda: {"x": make()})
    assert tk.CheckpointManager(tmp_path).latest_step == 12


def test_a_checkpoint_without_its_place_reads_a_stream_from_the_start(tmp_path, monkeypatch):
    whole = keras_progress.Progress.state_dict
    with monkeypatch.context() as patch:
        patch.setattr(
            keras_progress.Progress,
            "state_dict",
            lambda self: {name: part for name, part in whole(self).items() if name != "place"},
        )
        run(tmp_path / "run", DATA["generator"], stop=4)
    shutil.copytree(tmp_path / "run", tmp_path / "twice")
    with pytest.warns(UserWarning, match="does not record its position"):
        expected = run(tmp_path / "run", DATA["generator"])
    with pytest.warns(UserWarning, match="does not record its position"):
        run(tmp_path / "twice", DATA["generator"], stop=1)
    assert run(tmp_path / "twice", DATA["generator"]) == expected


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Only there does a thread read ahead.")
def test_the_saved_run_may_have_read_further_ahead_than_the_resumed_one(tmp_path):
    def batches(ahead):
        source = chain(islice(generator(np.random.default_rng(0)), 24), from_the_global_generator())
        yield from islice(source, 3)
        yield from list(islice(source, ahead))  # as a prefetch does whose buffer has grown
        yield from source

    expected = run(tmp_path / "whole", lambda: {"x": batches(22), "steps_per_epoch": 3}, epochs=10)
    folder = copy_up_to(4, tmp_path / "whole", tmp_path / "4")
    assert run(folder, lambda: {"x": batches(0), "steps_per_epoch": 3}, epochs=10) == expected
