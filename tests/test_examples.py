"""The examples, killed for real."""

import json
import re
import runpy
import string
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, run_python
from tiny_models import save_tiny_gpt

import tensorkeep as tk
from tensorkeep import cli

needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL and SIGSTOP")


def run_demo(*arguments):
    command = [sys.executable, ROOT / "examples" / "demo.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("SIGKILL") == 2
    assert int(re.search(r"resumed at step (\d+)", result.stdout)[1]) > 1
    assert "Bit-identical" in result.stdout
    return result.stdout


@pytest.mark.processes
@needs_signals
def test_the_demo():
    run_demo("--save-every=5")


@pytest.mark.processes
@needs_signals
def test_fine_tuning_a_tiny_model_of_the_same_architecture(tmp_path):
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    words += [f"##{letter}" for letter in string.ascii_lowercase]
    BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(tmp_path)
    run_demo("finetune", f"--model={tmp_path}", "--steps=150", "--save-every=4")


@pytest.mark.processes
@needs_signals
def test_lora_on_a_tiny_model_of_the_same_architecture(tmp_path):
    save_tiny_gpt(tmp_path, n_embd=128, n_positions=4096)
    printed = run_demo("lora", f"--model={tmp_path}", "--steps=80", "--save-every=4")
    saves = re.findall(r"([\d,]+) bytes, of which ([\d,]+)", printed)
    shares = [int(written.replace(",", "")) / int(size.replace(",", "")) for size, written in saves]
    assert shares[:2] == [1, 1]
    assert 0 < max(shares[3:]) < 0.1


@pytest.mark.processes
@needs_signals
def test_sft_on_a_tiny_model_of_the_same_architecture(tmp_path):
    pytest.importorskip("trl")
    save_tiny_gpt(tmp_path)
    printed = run_demo("sft", f"--model={tmp_path}", "--steps=60", "--save-every=4")
    first, second = re.findall("generated '(Called when the instance.+)", printed)
    assert first == second


def test_diverging_run_is_diagnosed_rolled_back_and_finished(tmp_path, capsys):
    train, run = runpy.run_path(str(ROOT / "examples" / "diverging.py"))["train"], str(tmp_path / "run")
    with pytest.warns(UserWarning, match="turned NaN"):
        train(run, blocks=4, steps=500, highest_rate=10)
    assert cli.main(["health", run, "--json"]) == 1
    printed = capsys.readouterr().out
    found = json.loads(printed[printed.index("{") :])
    assert (found["first_bad_step"] - found["last_good_step"], found["keys"][0]) == (50, "model/0/up/weight")
    assert cli.main(["rollback", run, "--to", "best", "--yes"]) == 0
    train(run, blocks=4, steps=500, highest_rate=0.02)
    assert float(capsys.readouterr().out.split()[-1]) < 0.05
    assert cli.main(["health", run]) == 0


def test_warm_starting_a_tiny_model_of_the_same_architecture(tmp_path, monkeypatch, capsys):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=20, **sizes)).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["warm_start.py", f"--model={tmp_path}"])
    runpy.run_path(str(ROOT / "examples" / "warm_start.py"))
    printed = capsys.readouterr().out
    assert "assignment_map={'/': 'bert/'} would match 23" in printed
    assert "Loaded 23 of 25 tensors" in printed


@pytest.mark.processes
def test_no_framework_is_imported_unasked(path):
    tk.save(path, {"model": torch.nn.Linear(2, 2).bfloat16(), "dtype": torch.float16})
    run_python(
        """
        import sys
        from tensorkeep import *
        assert not {"torch", "ml_dtypes"} & set(sys.modules)
        tree = load(sys.argv[1])
        assert (tree["model"]["weight"].dtype.name, tree["dtype"]) == ("bfloat16", "torch.float16")
        save(sys.argv[1], {**tree, "rng": RandomState()})
        assert "torch" not in sys.modules
        """,
        path,
    )
