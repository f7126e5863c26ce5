import json
import logging

import numpy as np
import pytest
from corpus import CORPUS, assert_matches, expected, needs_corpus, path_of
from helpers import assert_same, run_python

import tensorkeep as tk

torch = pytest.importorskip("torch")
nn = torch.nn


def full(value, *shape, dtype=np.float32):
    return np.full(shape, value, dtype)


def test_it_fills_what_matches_casts_and_reports(path, caplog):
    tk.save(path, {"a": full(1, 2, 3), "b": full(2, 1, dtype=np.float64), "old": full(3, 1), "step": 5})
    state = {"a": full(0, 2, 3), "b": full(0, 1, dtype=np.float16), "<new>\x1b": full(9, 4), "step": 0}
    with caplog.at_level(logging.INFO, "tensorkeep"):
        status = tk.warm_start(path, state)
    assert [np.max(value) for value in state.values()] == [1, 2, 9, 5]
    assert (status.restored, status.missing, status.unused) == (["a", "b", "step"], ["<new>\x1b"], ["old"])
    assert (
        caplog.messages
        == str(status).splitlines()
        == [
            "name = a, shape = (2, 3), *INIT_FROM_CKPT*",
            "name = b, shape = (1,), *INIT_FROM_CKPT*",
            "name = <new>\\x1b, shape = (4,)",
            "Loaded 2 of 3 tensors, with 7 of 11 values.",
            "Cast, float64 to float16: 'b'.",
            "Unused (1): 'old'.",
        ]
    )
    assert "<td>&lt;new&gt;\\x1b</td>" in status._repr_html_()


def test_a_dry_run_changes_nothing(path):
    tk.save(path, {"w": full(1, 1), "step": 5})
    state = {"w": full(0, 2), "step": 0}
    status = tk.warm_start(path, state, on_mismatch="overlap", dry_run=True)
    assert (state["w"].any(), state["step"], status.restored) == (False, 0, ["w", "step"])
    assert "Would load 1 of 1" in str(status)


def test_another_shape_raises_or_is_skipped_or_overlaps(path):
    tk.save(path, {"w": np.arange(6.0).reshape(3, 2), "same": full(1, 1)})
    state = {"w": full(9, 2, 3), "same": full(0, 1)}
    with pytest.raises(tk.MismatchError, match=r"(?s)'w': float64\[3, 2\] is stored.*on_mismatch"):
        tk.warm_start(path, state)
    assert state["same"] == 0
    status = tk.warm_start(path, state, on_mismatch="skip")
    assert (state["w"].min(), status.mismatched, status.missing, status.unused) == (9, ["w"], [], [])
    with pytest.raises(AssertionError, match="'w'"):
        status.assert_consumed()
    assert "Copied in part, (3, 2) into (2, 3): 'w'" in str(tk.warm_start(path, state, on_mismatch="overlap"))
    assert state["w"].tolist() == [[0, 1, 9], [2, 3, 9]]
    with pytest.raises(ValueError, match="on_mismatch"):
        tk.warm_start(path, state, on_mismatch="ignore")


@pytest.mark.parametrize("live", [full(0, 2), full(0, 2, 2, dtype=np.int32)])
def test_another_rank_or_kind_of_number_is_never_overlapped(path, live):
    tk.save(path, {"w": full(1, 2, 2)})
    with pytest.raises(tk.MismatchError, match="'w'"):
        tk.warm_start(path, {"w": live}, on_mismatch="overlap")


def language_model(words):
    model = nn.Sequential(nn.Embedding(words, 2), nn.BatchNorm1d(2), nn.Linear(2, words))
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize("on_mismatch", ["overlap", "skip"])
def test_a_grown_vocabulary_keeps_its_rows_and_gets_no_wrong_moments(path, on_mismatch):
    old, new = language_model(3), language_model(5)
    sum(each.sum() for each in old["model"].parameters()).backward()
    old["optimizer"].step()
    tk.save(path, old)
    model, before = new["model"], {name: each.clone() for name, each in new["model"].state_dict().items()}
    tk.warm_start(path, new, on_mismatch=on_mismatch)
    for name in ("0.weight", "2.bias"):
        first = old["model"].state_dict()[name] if on_mismatch == "overlap" else before[name][:3]
        assert_same(model.state_dict()[name], torch.cat([first, before[name][3:]]))
    assert set(map(id, new["optimizer"].state)) == set(map(id, model[1].parameters()))


def test_a_model_on_the_meta_device_and_a_lazy_one(path):
    original = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    tk.save(path, original)
    with torch.device("meta"):
        model, grown = (nn.Sequential(nn.Linear(width, 3), nn.Linear(3, 2)).bfloat16() for width in (2, 4))
    with pytest.warns(UserWarning, match="Still on the meta device.*'1.weight'"):
        tk.warm_start(path, model, on_mismatch="skip")
    assert_same(model[0].weight.data, original[0].weight.data.bfloat16())
    with pytest.raises(tk.MismatchError, match="on the meta device"):
        tk.warm_start(path, grown, on_mismatch="overlap")
    assert "0/weight, shape = (3, 2), *INIT" in str(
        tk.warm_start(path, nn.Sequential(nn.LazyLinear(3).double()))
    )


STORED = {"enc": {"a": full(1, 1), "b": full(2, 1)}, "head.w": full(3, 1)}


@pytest.mark.parametrize(
    ("assignment_map", "values"),
    [
        ({"enc/": "left/"}, [1, 2, 0, 0, 0, 0]),
        ([("enc/", "left/"), ("enc/", "right/")], [1, 2, 1, 2, 0, 0]),
        ({"enc/": "/"}, [0, 0, 0, 0, 1, 0]),
        ({"head/w": ["a", "right/b"]}, [0, 0, 0, 3, 3, 0]),
        ({"head.w": "left/a", "enc/": "left/", "/": "/"}, [3, 2, 0, 0, 0, 3]),
    ],
)
def test_assignment_maps(path, assignment_map, values):
    tk.save(path, STORED)
    leaves = [full(0, 1) for _ in range(6)]
    state = {
        "left": dict(zip("ab", leaves[:2], strict=True)),
        "right": dict(zip("ab", leaves[2:4], strict=True)),
    }
    status = tk.warm_start(
        path, state | {"a": leaves[4], "head": {"w": leaves[5]}}, assignment_map=assignment_map
    )
    assert [leaf[0] for leaf in leaves] == values
    assert status.unused == [key for key, n in [("enc/a", 1), ("enc/b", 2), ("head.w", 3)] if n not in values]


@pytest.mark.parametrize(
    ("entry", "error", "message"),
    [
        (("nope/", "x/"), tk.MismatchError, "matches nothing that is stored"),
        (("enc", "x"), tk.MismatchError, "A prefix ends in '/'"),
        (("enc/", "nope/"), tk.MismatchError, "matches nothing in the state"),
        (("enc/a", "nope"), tk.MismatchError, "matches nothing in the state"),
        (("enc/a", "w"), tk.MismatchError, "Both .* give a value to 'w'"),
        (("enc/", "x"), ValueError, "two prefixes"),
    ],
)
def test_a_wrong_entry_raises_and_changes_nothing(path, entry, error, message):
    tk.save(path, STORED)
    state = {"w": full(0, 1)}
    with pytest.raises(error, match=message):
        tk.warm_start(path, state, assignment_map=[("head.w", "w"), entry])
    assert state["w"] == 0


def layers(*names):
    return {f"layer.{n}.{name}": full(0, 2) for n in range(3) for name in names}


@pytest.mark.parametrize(
    ("stored", "live", "hint"),
    [
        (layers("w", "b"), {"bert": layers("w", "b")}, "assignment_map={'/': 'bert/'} would match 6 more"),
        (
            {"model": {"module": layers("w")}},
            {"model": layers("w")},
            "{'model/module/': 'model/'} would match 3",
        ),
        ({"old": layers("w")}, {"new": layers("w")}, "{'old/': 'new/'}"),
        (layers("gamma"), layers("weight"), r"source.rename(r'\bgamma\b', 'weight') would match 3"),
    ],
)
def test_when_nothing_matches_the_error_says_what_would(path, stored, live, hint):
    tk.save(path, stored)
    with pytest.raises(tk.MismatchError, match="Nothing matches") as caught:
        tk.warm_start(path, live)
    assert hint in str(caught.value)


def test_when_little_matches_a_warning_is_logged(path, caplog):
    tk.save(path, {"net": layers("w"), "scale": full(1, 1)})
    tk.warm_start(path, layers("w") | {"scale": full(0, 1)})
    assert "{'net/': '/', '/': '/'} would match 3" in caplog.text


def test_resume_warm_starts_only_a_new_run(path, tmp_path):
    tk.save(path, {"w": full(1, 1)})
    state = {"model": {"w": full(0, 1)}}
    with tk.CheckpointManager(tmp_path / "run") as manager:
        with pytest.raises(tk.MismatchError, match="'model/'"):
            manager.resume(state, init_from=path)
        assert manager.resume(state, init_from=lambda state: tk.warm_start(path, state["model"])) == 0
        assert state["model"]["w"] == 1
        manager.save(0, {"model": {"w": full(5, 1)}})
        assert manager.resume(state, init_from=tmp_path / "deleted since") == 0
        assert state["model"]["w"] == 5


def test_progress_is_shown_on_request_only(path, capsys):
    state = {"w": full(1, 1000)}
    tk.save(path, state)
    assert capsys.readouterr().err == ""
    for call in (tk.save, tk.restore, tk.load, tk.warm_start):
        call(path, state, progress=True)
        assert "4.0/4.0 kB" in capsys.readouterr().err


BERT = CORPUS / "tensorflow" / "bert-tiny"


@pytest.mark.processes
@needs_corpus
def test_an_original_bert_gives_tensorflows_outputs(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        **json.loads((BERT / "config.json").read_text()) | {"hidden_act": "gelu_new"}
    )
    outputs = json.loads((BERT / "outputs.json").read_text())
    inputs = {name: torch.tensor(outputs[name]) for name in ("input_ids", "attention_mask", "token_type_ids")}
    warm = transformers.BertForPreTraining(config).eval()
    with pytest.raises(tk.MismatchError, match=r"presets\.bert"):
        tk.warm_start(BERT, warm)
    tk.warm_start(tk.presets.bert(tk.open(BERT)), warm).assert_consumed()

    code = "import sys; sys.modules.update(tensorflow=None, torch=None); import tensorkeep.__main__"
    run_python(code, "convert", BERT / "bert_model.ckpt", tmp_path / "hf", "--preset", "bert")
    config.save_pretrained(tmp_path / "hf")
    for model in (warm, transformers.BertForPreTraining.from_pretrained(tmp_path / "hf")):
        found = dict(model(**inputs)) | dict(
            zip(("sequence_output", "pooled_output"), model.bert(**inputs).values(), strict=True)
        )
        assert len(found) == 4
        for name, value in found.items():
            torch.testing.assert_close(value, torch.tensor(outputs[name]), atol=1e-4, rtol=0)

    report = str(tk.warm_start(tk.presets.bert(BERT), transformers.BertForSequenceClassification(config)))
    fresh = [line for line in report.splitlines() if line.startswith("name") and "*INIT" not in line]
    assert fresh == ["name = classifier/weight, shape = (2, 32)", "name = classifier/bias, shape = (2,)"]


@needs_corpus
def test_a_tensorflow_run_by_latest_step_and_path_with_and_without_averages():
    case, run = expected("tensorflow/bidaf-ema"), path_of("tensorflow/bidaf-ema")
    for source, tensors in [
        (tk.open(run), case["tensors"]),
        (tk.open(run, step=10), case["earlier"]["save/basic-10"]),
        (tk.open(run / "basic-20"), case["earlier"]["save/basic-20"]),
    ]:
        assert_matches(source, tensors)
        averaged = tensors | {weight: tensors[average] for weight, average in case["ema"].items()}
        assert averaged != tensors
        assert_matches(source.ema(), averaged)
        state = {key: np.zeros(tensors[key]["shape"], np.float32) for key in case["ema"]}
        tk.warm_start(source.ema(), state).assert_existing_objects_matched()
        assert_same(state, {key: source[average].read() for key, average in case["ema"].items()})


def trained(dtype=torch.float32):
    state = language_model(3)
    state["model"].to(dtype)
    for each in state["model"].parameters():
        each.grad = torch.ones_like(each)
    return state


def test_a_cast_parameters_moments_are_cast_and_skip_reaches_the_warm_start(path, tmp_path):
    old, new, fresh = trained(), trained(torch.bfloat16), trained()
    old["optimizer"].step()
    tk.save(path, old)
    tk.warm_start(path, new)
    new["optimizer"].step()
    assert [float(each["step"]) for each in new["optimizer"].state.values()] == [2] * 4
    tk.CheckpointManager(tmp_path / "run").resume(fresh, init_from=path, skip="^optimizer")
    assert not fresh["optimizer"].state
    assert_same(fresh["model"].state_dict(), old["model"].state_dict())


def test_a_rename_that_would_spoil_more_than_it_mends_is_not_suggested(path):
    tk.save(path, layers("dense.w", "dense.b", "attn.dense.w", "attn.dense.b"))
    report = str(
        tk.warm_start(path, layers("fc.w", "fc.b", "attn.dense.w", "attn.dense.b"), on_mismatch="skip")
    )
    assert "Loaded 6 of 12" in report
    assert "rename" not in report


@pytest.mark.parametrize("on_mismatch", ["error", "skip"])
def test_a_skip_that_matches_nothing_is_named(path, caplog, on_mismatch):
    tk.save(path, {"body": full(1, 2), "head": {"w": full(1, 3)}})
    state = {"body": full(0, 2), "head": {"w": full(0, 3)}}
    assert "matches no key" not in str(tk.warm_start(path, state, skip="^head/", on_mismatch=on_mismatch))
    state["head"]["w"] = full(0, 4)
    try:
        said = str(tk.warm_start(path, state, skip=r"^head\.", on_mismatch=on_mismatch))
        assert said.splitlines()[-1] in caplog.messages
    except tk.MismatchError as error:
        said = str(error)
    assert "matches no key of the state or the checkpoint" in said
