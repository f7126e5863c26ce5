"""The manual's code runs, its links lead somewhere, and its reference is true."""

import inspect
import re
import textwrap
from functools import reduce

import pytest
import torch
from helpers import ROOT
from ranks import on_ranks
from sharded_model import Net, fully_shard, mesh_of
from torch.utils.data import DataLoader, DistributedSampler

import tensorkeep as tk
import tensorkeep.integrations

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}

TORCH = """
    import torch

    def build():
        torch.manual_seed(0)
        model = torch.nn.ModuleDict({"embed": torch.nn.Embedding(12, 2), "head": torch.nn.Linear(2, 1)})
        optimizer = torch.optim.AdamW(model.parameters())
        return {"model": model, "optimizer": optimizer}

    def train_step(state, step):
        state["model"].head(state["model"].embed.weight).sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()

    state = build()
    train_step(state, 1)
    model, optimizer = state.values()
    schedule = scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    root = net = tk.Checkpoint(w=torch.ones(2))
    manager = tk.CheckpointManager("runs/gpt", background=False)
"""
A_RUN = f"{TORCH}\n    manager.save(2000, state)\n"

# For each page, what it takes for granted, and what must hold after its code.
SCENES = {
    "README.md": (
        f"{TORCH}\n    loader, seen = range(7), []\n    train_step = seen.append",
        "assert len(seen) == 100_000 and manager.steps == [1000, *range(91_000, 100_001, 1000)]",
    ),
    "guide.md": (A_RUN, "assert rows.shape == (10, 2)"),
    "settings.md": ("", "assert longer['schedule'].T_max == 5000"),
    "runs.md": (f"{A_RUN}\n    evaluate = lambda model: 0.5", "assert step == 2000"),
    "fast-saves.md": (
        TORCH,
        "assert manager.steps == [100, 200, 300]\n"
        "assert tk.load('best')['optimizer']['state']['model/head/bias']['step'] == 301",
    ),
    "pytorch.md": (A_RUN, "assert manager.steps == [2000]"),
    "formats.md": (A_RUN, "assert 'head.bias' in tk.open('export/model.safetensors')"),
    "pretrained.md": (
        """
    import pytest
    from tiny_models import save_tiny_gpt, tiny_gpt as base
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    save_tiny_gpt("base-model")
    model = base()
        """,
        "assert again.lm_head.weight.equal(model.lm_head.weight) and len(tk.open('adapter')) == 2",
    ),
    "trainer.md": (
        "from trainers import ROWS as dataset, steps_in, tiny_gpt\nmodel = tiny_gpt()",
        "assert steps_in('runs/gpt') == [20, 30]",
    ),
    "accelerate.md": (
        """
        import pytest

        pytest.importorskip("accelerate")
        """,
        "assert manager.steps[-1] == 24 and loader.iteration == 3\n"
        "type(accelerator.state)._reset_state(True); type(accelerator.gradient_state)._reset_state()",
    ),
    "storage.md": (TORCH, "assert done == 0"),
    "run-log.md": ("", "assert open('run/eval/dev-000100.json').read().count('0.91') == 1"),
    "pytorch-files.md": (
        TORCH
        + """
    saved = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    torch.save({name: each.state_dict() for name, each in saved.items()} | {"epoch": 3}, "epoch3.pt")
        """,
        "assert torch.load('export.pt')['epoch'] == 3",
    ),
    "moving.md": (
        TORCH
        + """
    torch.save({name: each.state_dict() for name, each in state.items()} | {"epoch": 3}, "epoch3.pt")
        """,
        "assert manager.steps == [3]",
    ),
    "tensorflow-files.md": (
        """
        import numpy as np, tensorflow as tf

        net = tf.Module()
        net.w = tf.Variable(5.0)
        old = tf.train.Checkpoint(net=net)
        for _ in range(5):
            old.save("old/ckpt")
        net.w.assign(0.0)
        state = {"bert/pooler/dense/kernel": np.ones((2, 2))}
        tk.save("runs/bert/model.ckpt-120", state, format="tensorflow", state_file=True)
        """,
        "assert net.w == 5 and kernel.sum() == 4",
    ),
    "tensorflow.md": (
        """
        import tensorflow as tf

        net, optimizer, dataset = tf.Module(), tf.Module(), tf.data.Dataset.range(64)
        net.w = tf.Variable(0)
        train_step = lambda batch: net.w.assign_add(1)
        checkpoint = tf.train.Checkpoint(net=net)
        checkpoint.write("old/ckpt-5")
        """,
        "assert net.w == 0 and tk.load('runs/net')['net']['w'] == 1000",
    ),
    "keras.md": (
        """
        import keras, numpy as np

        model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
        x, y = np.ones((10, 2)), np.ones((10, 1))
        model.compile("adam", "mse")
        model.optimizer.build(model.trainable_variables)
        model.save("model.keras")
        """,
        "assert manager.latest_step == 20 and model.optimizer.iterations.numpy() == 0",
    ),
    "lightning.md": (
        """
        import lightning, torch

        class Net(lightning.LightningModule):
            def __init__(self, width):
                super().__init__()
                self.save_hyperparameters()
                self.w = torch.nn.Parameter(torch.ones(width))

            def training_step(self, batch):
                return self.w.sum()

            def validation_step(self, batch):
                self.log("val_loss", self.w.sum())

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.5)

            def train_dataloader(self):
                return torch.utils.data.DataLoader([0.0])

            val_dataloader = train_dataloader
        """,
        "assert best.w.tolist() == [-9] * 64",
    ),
}
SELF_CONTAINED = ["objects.md", "extending.md", "warm-start.md", "jax.md"]
SHORTER = {"runs.md": ("timeout=3600", "timeout=0.1"), "tensorflow.md": ("100_001", "1_001")}


def code_of(page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL))
    return code.replace(*SHORTER[page]) if page in SHORTER else code


def with_marks(page):
    marks = [pytest.mark.processes] if "s3://" in code_of(page) else []
    if page == "README.md":  # It trains for 100,000 steps.
        marks.append(pytest.mark.slow)
    return pytest.param(page, marks=marks)


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize(
    "page", [with_marks(each) for each in PAGES if code_of(each) and each != "distributed.md"]
)
def test_the_code_of_a_page(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    code, names = code_of(page), {"tk": tk, "__name__": __name__}
    before, after = ("", "") if page in SELF_CONTAINED else SCENES[page]
    if "s3://" in code:
        code = code.replace("s3://my-bucket", request.getfixturevalue("s3").url)
    assert "assert" in code + after
    for part in (textwrap.dedent(before), code, after):
        exec(part, names)


def run_the_distributed_page(rank, folder):
    seen, model = [], Net()
    names = {"tk": tk, "torch": torch, "fully_shard": fully_shard, "mesh": mesh_of(), "Model": Net}
    names |= {"DataLoader": DataLoader, "DistributedSampler": DistributedSampler, "samples": range(10)}
    names |= {"model": model, "steps": 1000, "train_step": seen.append}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(code_of("distributed.md"), names)
    return len(seen), names["model"].gain.full_tensor().item()


@pytest.mark.processes
def test_the_code_for_many_processes(tmp_path):
    tk.save(tmp_path / "downloads" / "llama", Net().state_dict() | {"gain": torch.tensor([7.0])})
    assert on_ranks(2, run_the_distributed_page, tmp_path) == [(1000, 7)] * 2
    assert tk.CheckpointManager(tmp_path / "runs" / "gpt").steps == [1000]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8")):
        file = PAGES[page].parent / target if target else PAGES[page]
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
    assert f"docs/{page}" in PAGES["README.md"].read_text("utf-8") or page == "README.md"


def spelled(function):
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    bare = inspect.Signature([each for each in parameters if each.name != "self"])
    return str(bare).replace("<built-in function time>", "time.time")


def test_the_reference_has_every_name_with_its_arguments():
    text = PAGES["api.md"].read_text("utf-8")
    assert [name for name in tk.__all__ if f"`{name}" not in text] == []
    rows = [
        re.findall(r"`([\w.]+)(\(.*?\))?`", line.split("| [")[0])
        for line in text.split("## ", 1)[1].splitlines()
        if line.startswith("|")
    ]
    for (name, arguments), *members in filter(None, rows):
        owner = reduce(getattr, name.split("."), tensorkeep)
        assert not arguments or arguments == spelled(owner)
        for member, arguments in members:
            assert not arguments or arguments == spelled(getattr(owner, member))
            assert hasattr(owner, member) or hasattr(tk, member)
