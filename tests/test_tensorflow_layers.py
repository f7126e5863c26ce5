"""The state that the layers of tf-keras hide from TensorFlow's checkpoints, or keep copies of."""

import numpy as np
import pytest
from helpers import keys_of

import tensorkeep as tk

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("tf_keras")

ROWS = np.random.default_rng(0).normal(3, size=(8, 3)).astype("float32")


def outputs(layer, inputs, **options):
    return layer(inputs, **options).numpy().tolist()


def with_dropout():
    return keras.Sequential(
        [keras.layers.Dense(8, input_shape=(3,)), keras.layers.Dropout(0.5, rng_type="stateful")]
    )


@pytest.mark.parametrize("strict", [True, False])
def test_dropout_goes_on_with_its_generator(path, caplog, strict):
    (saved := with_dropout())(ROWS, training=True)
    tk.save(path, saved)
    tk.restore(path, fresh := with_dropout(), strict=strict).run_restore_ops().assert_consumed()
    assert outputs(fresh, ROWS, training=True) == outputs(saved, ROWS, training=True)
    assert not caplog.text


def test_tensorflows_files_go_without_the_generator(tmp_path, caplog):
    saved, fresh = (tf.train.Checkpoint(net=with_dropout()) for _ in range(2))
    tk.restore(theirs := saved.write(str(tmp_path / "theirs")), fresh)
    assert "net/layer-1/_random_generator/_generator/_state_var is not in the checkpoint" in caplog.text
    tk.save(export := str(tmp_path / "export"), saved, format="tensorflow")
    assert keys_of(export) == keys_of(theirs)
    fresh.read(export).assert_consumed()


@pytest.mark.parametrize(
    "make", [keras.layers.Normalization, lambda: keras.layers.Discretization(num_bins=4)]
)
@pytest.mark.parametrize("is_adapted", [True, False])
def test_a_layer_computes_with_its_restored_statistics(path, make, is_adapted):
    saved, fresh = make(), make()
    saved.build(ROWS.shape)
    fresh.build(ROWS.shape)
    if is_adapted:
        saved.adapt(ROWS)
    tk.save(path, saved)
    tk.restore(path, fresh)
    assert outputs(fresh, ROWS) == outputs(saved, ROWS)


@pytest.mark.parametrize("mode", ["int", "multi_hot", "tf_idf"])
def test_an_adapted_vocabulary_is_restored(tmp_path, mode):
    saved, fresh = (keras.layers.TextVectorization(output_mode=mode) for _ in range(2))
    tk.save(tmp_path / "before", saved)
    saved.adapt(["a b c c", "c é"])
    tk.save(tmp_path / "after", saved)
    for name in ("before", "after", "after"):
        tk.restore(tmp_path / name, fresh)
    assert fresh.get_vocabulary() == saved.get_vocabulary()
    assert outputs(fresh, ["é c x a"]) == outputs(saved, ["é c x a"])


def test_a_vocabulary_that_is_replaced_is_reported(path):
    saved, other = (keras.layers.IntegerLookup(invert=True) for _ in range(2))
    saved.set_vocabulary([7, 5, 9])
    other.set_vocabulary([4])
    tk.save(path, saved)
    with pytest.warns(UserWarning, match="another vocabulary"):
        tk.restore(path, other)
    assert outputs(other, [1, 2, 3]) == [7, 5, 9]


def test_a_copy_keeps_its_mixed_precision(path):
    saved, like = (keras.layers.Dense(2, dtype="mixed_bfloat16") for _ in range(2))
    saved.build(ROWS.shape)
    like.build(ROWS.shape)
    tk.save(path, saved)
    assert outputs(tk.load(path, like), ROWS) == outputs(saved, ROWS) != outputs(like, ROWS)
