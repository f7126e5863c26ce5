"""Arguments as people type them, and folders that their tools have touched."""

import json
import os
import shlex
import sys

import numpy as np
import pytest
from helpers import data_files, flip_bit, run_python, state_of, train, value_at

import tensorkeep as tk
from tensorkeep.cli.examples import EXAMPLES
from tensorkeep.util.spellings import bytes_in, count_in

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n".encode()


@pytest.mark.parametrize(
    "step",
    [
        "10000",
        "10,000",
        "10_000",
        "10k",
        "10K",
        "1e4",
        "0.01M",
        " 10k\r",
        "step-00010000",
        "checkpoint-10000",
    ],
)
def test_spellings_of_a_step(cli, step):
    train("run", [10_000, 20_000])
    assert cli("show run --key w --json --step", step)["value"] == [10_000] * 3
    assert (
        tk.load("run", step=step)["w"][0]
        == tk.CheckpointManager("run").resume(state_of(0), step=step)
        == 10_000
    )


def test_latest_and_what_is_no_step(cli):
    train("run", [1, 2])
    assert value_at("run", "latest") == value_at(tk.CheckpointManager("run").path("Latest")) == 2
    for wrong in ("10.000", "1,00", "1.2345k", "ten", "٣"):
        assert "such as 10000 or 10k" in cli("show run --step", wrong, status=2)


def test_numbers_and_sizes():
    assert [count_in(each) for each in ("1,234,567", "2.5k", "3m", "-1", "", "1kb")] == [
        1234567,
        2500,
        3_000_000,
        *[None] * 3,
    ]
    assert [bytes_in(each) for each in ("5GB", "5 gb", "1.5GiB", "500M", "77", "5GBs")] == [
        5e9,
        5e9,
        1.5 * 2**30,
        5e8,
        77,
        None,
    ]


def test_sizes_and_names_of_formats(cli):
    tk.save("saved", {"a": np.ones(100), "b": np.ones(100)})
    cli("convert saved one --format HF --max-shard-size 1kB")
    tk.save("two", tk.open("saved"), format="HuggingFace", max_shard_bytes="1 KB")
    assert sorted(os.listdir("one")) == sorted(os.listdir("two"))
    assert len(os.listdir("one")) == 3
    assert "Did you mean 'safetensors'?" in cli("convert saved out --format safetensros", status=2)
    assert "Did you mean 'health'?" in cli("helth saved", status=2)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "adapter_model.bin", "model_best.pth.tar", "A.PT.TAR"])
def test_usual_names_of_torch_files(cli, name):
    tk.save(name, state_of(1))
    assert (os.path.isfile(name), tk.open(name).format) == (True, "torch")
    os.remove(name)
    tk.save(name, state_of(1), format="tensorkeep")
    tk.save(name, state_of(2))
    assert (value_at(name), tk.open(name).format) == (2, "tensorkeep")


def test_file_urls_and_the_path_of_a_manifest(cli, tmp_path):
    url = (tmp_path / "my run é").as_uri()
    assert train(url, [1]) == tk.CheckpointManager(tmp_path / "my run é").steps == [1]
    manifest = f"{url}/step-00000001/manifest.json"
    assert value_at(manifest) == 1
    for command in ("ls", "show", "verify", "health"):
        cli(command, manifest)
    cli("copy", manifest, "copied")
    assert value_at("copied") == 1
    assert "file:///path" in cli("show file://server/run", status=2)


def test_hints_for_mistyped_keys_metrics_and_steps(cli):
    with tk.CheckpointManager("run") as manager:
        for step in (10, 20, 30):
            manager.save(step, {"model": {"encoder": np.ones(1)}, "n": 1}, metrics={"val_loss": 1})
    assert "Did you mean 'model'" in cli("convert run out --select modle", status=2)
    assert "Did you mean 'encoder'" in cli("convert run out --drop encodr", status=2)
    assert "'model/encoder'" in cli("show run --key model/encodr", status=2)
    assert "Did you mean 'val_loss'?" in cli("prune run --keep-best val-loss", status=2)
    assert "nearest are 20 and 30" in cli("show run --step 29", status=2)


def test_average_takes_the_views_and_casts_last(cli):
    for name, value, other in [("a", 1, 2), ("b", 1 + 2**-7 + 2**-9, 5)]:
        tk.save(name, {"model": {"w": np.full(1, value + 2**-8)}, "other": np.ones(other)})
    cli("average a b --cast bf16 --select model --rename w v -o mean")
    ((name, mean),) = tk.load("mean").items()
    assert (name, mean.dtype.name, float(mean[0])) == ("v", "bfloat16", 1 + 2**-7)


@pytest.mark.parametrize("command", EXAMPLES)
def test_the_examples_of_each_help_run(cli, capsys, command):
    if command == "report":
        pytest.importorskip("matplotlib")
    with pytest.raises(SystemExit):
        cli(f"{command} --help")
    examples = capsys.readouterr().out.partition("examples:\n")[2].splitlines()
    with tk.CheckpointManager("runs/gpt", keep_best=tk.Best("loss"), keep_last=3) as manager:
        for step in (10_000, 20_000):
            manager.save(step, state := {"model": {"head": {"bias": np.ones(1)}}}, metrics={"loss": step})
    for name in ("a.safetensors", "b.pt", "epoch1.pt", "epoch2.pt"):
        tk.save(name, state)
    assert len(examples) >= 2
    for line in examples:
        cli("", *shlex.split(line)[1:]) if "--json" not in line else cli(line.removeprefix("  tensorkeep"))


@pytest.mark.parametrize("width", [40, 60, 80, 100, 250])
@pytest.mark.parametrize("command", ["ls", "health"])
def test_tables_fit_the_terminal(cli, monkeypatch, command, width):
    metrics = {step: {"val_loss": 1 / step, "精度": 0.5, "learning_rate": 1e-4} for step in (1, 2, 3)}
    train("a-rather-long-name", metrics, metrics=metrics, keep_last=2, keep_best=tk.Best("val_loss"))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", str(width))
    printed = cli(f"{command} a-rather-long-name")
    assert max(len(line) + line.count("精") + line.count("度") for line in printed.splitlines()) <= width
    assert [line.split()[0] for line in printed.splitlines()[:3]] == ["step", "2", "3"]
    assert ("val_loss" in printed or width < 60) and ("…" not in printed or width < 250)  # noqa: PT018


EDITS = {
    "newline": lambda data: data + b"\n",
    "Windows": lambda data: b"\xef\xbb\xbf" + data + b"\r\n",
    "indented": lambda data: json.dumps(json.loads(data), indent=2, ensure_ascii=False).encode() + b"\n",
}


@pytest.mark.parametrize("edit", EDITS)
def test_json_files_that_an_editor_has_saved(cli, tmp_path, edit):
    with tk.CheckpointManager("run", keep_last=1, keep_best=tk.Best("x")) as manager:
        manager.save(1, state_of(1) | {"é": 1e-7})
    tk.report_metrics("run", 1, {"x": 0.5})
    for file in tmp_path.rglob("*.json"):
        file.write_bytes(EDITS[edit](file.read_bytes()))
    tk.verify("run")
    cli("copy run copied")
    assert tk.load("copied", step="best")["é"] == 1e-7
    with tk.CheckpointManager("run", keep_last=1) as manager:
        manager.save(manager.resume(state := state_of(0) | {"é": 0}) + 1, state)
    assert sorted(os.listdir("run")) == ["step-00000002", "tensorkeep-metrics"]


def test_changed_value_is_still_damage(path):
    tk.save(path, {"step": 7})
    (path / "manifest.json").write_bytes(
        EDITS["indented"]((path / "manifest.json").read_bytes()).replace(b": 7", b": 8")
    )
    with pytest.raises(tk.CorruptError):
        tk.load(path)


@pytest.mark.parametrize("pattern", ["manifest.json", "*.index.json", "*.safetensors"])
@pytest.mark.parametrize(
    ("harm", "named"), [(lambda data: POINTER, "Git LFS pointer"), (lambda data: data[:-20], "cut short")]
)
@pytest.mark.parametrize("format", ["tensorkeep", "huggingface"])
def test_pointer_or_cut_download_is_named_with_its_file(path, format, pattern, harm, named):
    tk.save(
        path,
        {"a": np.ones(100), "b": np.ones(100)},
        **{"format": format} | ({"max_shard_bytes": 900} if format != "tensorkeep" else {}),
    )
    for file in list(path.glob(pattern))[:1]:
        file.write_bytes(harm(file.read_bytes()))
        with pytest.raises(tk.CorruptError, match=f"{file.name}.*{named}"):
            tk.load(path)


@pytest.mark.parametrize(
    "name",
    [
        ".DS_Store",
        "._manifest.json",
        "desktop.ini",
        ".gitattributes",
        "manifest.json~",
        ".ipynb_checkpoints/x",
    ],
)
def test_what_tools_leave_in_a_folder(cli, tmp_path, name):
    tk.save("one", state_of(1))
    train("run", [1])
    for folder in ("one", "run", "run/step-00000001"):
        (tmp_path / folder / name).parent.mkdir(exist_ok=True)
        (tmp_path / folder / name).write_bytes(b"\0")
    tk.save("one", state_of(2))
    assert (tmp_path / "one" / name).exists()
    assert train("run", [2], keep_last=1) == [2]
    assert [each["step"] for each in cli("ls run --json")] == [2]
    assert "warning" not in cli("verify run")


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")


@on_linux
@pytest.mark.processes
def test_full_disk_gives_one_line_in_every_format(tmp_path):
    tk.save(tmp_path / "saved", {"w": np.ones(1 << 19, "f4")})
    code = """
        import resource, signal, sys
        from tensorkeep.cli import main
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        for format in ("tensorkeep", "npz", "torch", "safetensors", "huggingface", "tensorflow"):
            assert main(["convert", "saved", "out", "--format", format]) == 2
    """
    lines = run_python(code, cwd=tmp_path).stderr.splitlines()
    assert [("File too large" in line) for line in lines] == [True] * 6
    assert os.listdir(tmp_path) == ["saved"]


@on_linux
@pytest.mark.processes
def test_oversized_text_files_are_refused_within_a_gigabyte(tmp_path):
    def enlarge(file, start=b""):
        file.parent.mkdir(parents=True, exist_ok=True)
        with open(file, "ab") as opened:
            opened.write(start)
            opened.truncate(1200 << 20)

    enlarge(tmp_path / "data set/manifest.json", b'{"images": [')
    enlarge(tmp_path / "hub/model.safetensors.index.json", b'{"weight_map": {')
    enlarge(tmp_path / "keras/model.weights.json", b'{"weight_map": {"a": "m.weights.h5"')
    enlarge(tmp_path / "tensorflow/checkpoint", b'model_checkpoint_path: "')
    enlarge(tmp_path / "orbax/_METADATA", b'{"tree_metadata": {')
    enlarge(tmp_path / "trainer/checkpoint-1/trainer_state.json", b"{")
    for name, pattern in [
        ("manifest", "*/manifest.json"),
        ("index", "*/*.index.json"),
        ("report", "*metrics/*"),
    ]:
        train(tmp_path / name, [1])
        tk.report_metrics(tmp_path / name, 1, {"x": 1})
        enlarge(next((tmp_path / name).glob(pattern)))
    code = """
        import os, resource, sys
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        from tensorkeep.cli import main
        for name in os.listdir():
            main(["ls", name])
            assert main(["verify", name]), name
    """
    printed = run_python(code, cwd=tmp_path).stderr
    assert "Traceback" not in printed
    assert "memory" not in printed


def test_large_manifest_is_checked_before_it_is_held(path, monkeypatch):
    monkeypatch.setattr("tensorkeep.native.documents.MOST_UNCHECKED_BYTES", 5000)
    tk.save(path, state := {"text": "x" * 20_000, "w": np.ones(1)})
    data = (path / "manifest.json").read_bytes()
    (path / "manifest.json").write_bytes(EDITS["Windows"](data))
    assert tk.load(path)["text"] == state["text"]
    (path / "manifest.json").write_bytes(data.replace(b"xx", b"xy", 1))
    with pytest.raises(tk.CorruptError, match="fails its checksum"):
        tk.load(path)


def test_convert_says_so_if_nothing_has_chosen_a_format(cli):
    tk.save("saved", {"w": np.ones(2)})
    assert "a folder in tensorkeep's format" in cli("convert saved weights.bak")
    assert "folder" not in cli("convert saved weights.npz") + cli("convert saved out --format tensorkeep")


def test_slips_in_an_export_or_a_report_are_named(cli, tmp_path):
    tk.save("saved", {"state_dict": {"w": np.ones(2)}, "mode": "min"})
    assert "There are tensors under 'state_dict'" in cli("convert saved out --select model", status=2)
    (tmp_path / "output_dir" / "checkpoint-2").mkdir(parents=True)
    for name in ("README.md", "train_results.json", "checkpoint-2/tokenizer.json"):
        (tmp_path / "output_dir" / name).write_text("{}")
    assert "in each checkpoint-N" in cli("convert saved out --select state_dict --with output_dir", status=2)
    pytest.importorskip("matplotlib")
    assert "only as HTML" in cli("report saved -o curves.png", status=2)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["output_dir", "saved"]


def test_the_latest_step_is_one_step_for_verify_and_copy(cli):
    train("run", [1, 2])
    flip_bit(data_files("run/step-00000001")[0], -1)
    assert len(cli("verify run --step latest --json")["checkpoints"]) == 1
    cli("copy run one --step latest")
    assert (tk.load("one")["w"][0], os.path.exists("one/manifest.json")) == (2, True)
    assert cli("verify one --step latest --json")["ok"]
    assert "give --step twice" in cli("diff run run --step 2")


@pytest.mark.filterwarnings("ignore:.*values were not checked")
def test_runs_beside_an_export_are_verified_and_not_copied_with_damage(cli, tmp_path):
    train("runs/2024/gpt", [1, 2])
    tk.save("runs/model.safetensors", {"w": np.ones(2)})
    assert len(cli("verify runs --json")["checkpoints"]) == 3
    flip_bit(data_files(tmp_path / "runs/2024/gpt/step-00000001")[0], -1)
    assert "step-00000001: damaged" in cli("verify runs", status=1)
    assert "damaged" in cli("copy runs backup", status=1)
    assert not os.path.exists("backup")
