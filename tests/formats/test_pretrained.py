"""A checkpoint remembers a model's config, so that its export is a folder that `from_pretrained` loads."""

import json
import os

import numpy as np
import pytest
from helpers import ROOT, rewrite_manifest, run_python, snapshot
from ranks import on_ranks
from tiny_models import logits_of, tiny_lm, tiny_unet

import tensorkeep as tk
from tensorkeep.cli import main
from tensorkeep.formats import side_files
from tensorkeep.formats.common.export import Export
from tensorkeep.native import plain

pytestmark = pytest.mark.on_host


@pytest.fixture
def torch():
    pytest.importorskip("transformers")
    return pytest.importorskip("torch")


def export(folder, state, **options):
    tk.save(folder, state, format="huggingface", **options)


def loaded(folder):
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", "mixtral"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_run_exports_a_folder_that_loads(tmp_path, torch, kind, is_tied):
    model = tiny_lm(kind=kind, tie_word_embeddings=is_tied)
    model.generation_config.max_new_tokens = 7
    with tk.CheckpointManager(tmp_path / "run") as manager:
        manager.save(1, {"model": model, "optimizer": torch.optim.AdamW(model.parameters())})
    out, run = tmp_path / "out", str(tmp_path / "run")
    assert main(["convert", run, str(out), "--select", "model", "--format", "huggingface"]) == 0
    assert torch.equal(logits_of(loaded(out)), logits_of(model))
    assert loaded(out).generation_config.max_new_tokens == 7
    assert config_in(out)["architectures"] == [type(model).__name__]
    assert len(tk.open(out)) == len(model.state_dict()) - is_tied
    assert model.config.architectures is None


def test_the_config_outlasts_views_copies_and_conversions(tmp_path, torch, recwarn):
    model = tiny_lm(tie_word_embeddings=True)
    average = torch.optim.swa_utils.AveragedModel(model)
    tk.save(tmp_path / "a", {"net": torch.compile(torch.nn.DataParallel(model)), "ema": average})
    assert main(["copy", str(tmp_path / "a"), str(tmp_path / "b")]) == 0
    mean = tk.average([tmp_path / "a", tmp_path / "b"])
    tk.save(tmp_path / "c", mean.ema("ema/module", "net").rename("^net/", "x/y/"))
    export(tmp_path / "d", tk.open(tmp_path / "c").select("x/y").rename("/", "."), max_shard_bytes=2000)
    assert torch.equal(logits_of(loaded(tmp_path / "d")), logits_of(model))
    tk.save(tmp_path / "e", tk.open(tmp_path / "d"))
    export(tmp_path / "f", tk.open(tmp_path / "e").cast("bf16"))
    export(tmp_path / "d", tk.open(tmp_path / "a").select("ema/module").cast("bf16"))
    one, other = ({file.name: data for file, data in snapshot(tmp_path / name).items()} for name in "df")
    assert one.keys() == other.keys()
    assert config_in(tmp_path / "d") == config_in(tmp_path / "f")
    torch.testing.assert_close(
        loaded(tmp_path / "f").state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0
    )
    assert not [each for each in recwarn if "config" in str(each.message)]


def test_a_diffusers_model_gets_its_own_names(tmp_path, torch):
    pytest.importorskip("diffusers")
    export(tmp_path, tiny_lm())
    export(tmp_path, model := tiny_unet())
    assert sorted(os.listdir(tmp_path)) == ["config.json", "diffusion_pytorch_model.safetensors"]
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_an_export_whose_weights_would_not_be_found_is_refused(tmp_path, torch):
    model = tiny_lm()
    tk.save(tmp_path / "c", {"run": {"model": model}, "note": "text"})
    source = tk.open(tmp_path / "c")
    for state, advice in [
        (source, "--select run/model "),
        (torch.nn.ModuleDict({"net": model}), "--select net "),
        (source.select("run/model").rename("^", "x/"), "--select x "),
        (source.select("run/model").rename("weight", "kernel"), "none of the model's weights"),
    ]:
        with pytest.raises(tk.UnsupportedError, match=advice):
            export(tmp_path / "out", state)
        assert not (tmp_path / "out").exists()


def test_a_base_model_beside_its_head_loads_with_the_folders_config(tmp_path, torch):
    model = tiny_lm()
    model.config.save_pretrained(tmp_path)
    export(tmp_path, {"model": model.model, "lm_head": model.lm_head})
    assert torch.equal(logits_of(loaded(tmp_path)), logits_of(model))


def test_changed_tensors_leave_the_users_config(tmp_path, torch):
    tk.save(tmp_path / "c", tiny_lm(num_hidden_layers=2))
    tiny_lm().config.save_pretrained(tmp_path / "out")
    with pytest.warns(UserWarning, match=r"expects 'model\.layers\.1"):
        export(tmp_path / "out", tk.open(tmp_path / "c").drop("layers/1/"))
    assert loaded(tmp_path / "out").config.num_hidden_layers == 1


def test_a_config_fails_no_save_or_restore_and_leaks_no_token(tmp_path, torch):
    secret = "hf_" + "x" * 34
    model = tiny_lm(hub_token="plain", origin=f"https://me:plain@host/a?key={secret}", ids={"token": 1})
    tk.save(tmp_path / "c", model)
    manifest = (tmp_path / "c" / "manifest.json").read_text()
    assert "plain" not in manifest
    assert secret not in manifest
    assert r"\"token\":1" in manifest
    tk.restore(tmp_path / "c", tiny_lm(rms_norm_eps=0.1))
    model.config.callback = object()
    tk.save(tmp_path / "c", model)
    with pytest.warns(UserWarning, match=r"could not be recorded \(TypeError\)"):
        export(tmp_path / "out", tk.open(tmp_path / "c"))


def test_new_weights_never_lie_beside_the_old_config(tmp_path, torch, monkeypatch):
    models, commit = [tiny_lm(1, rms_norm_eps=0.1), tiny_lm(2)], Export.commit
    export(tmp_path, models[0])
    seen = []

    def watched(*arguments):
        commit(*arguments)
        if not (tmp_path / "config.json").exists():
            seen.append("does not load")
        else:
            seen.append("new" if torch.equal(logits_of(loaded(tmp_path)), logits_of(models[1])) else "wrong")

    monkeypatch.setattr(Export, "commit", watched)
    export(tmp_path, models[1])
    assert set(seen) == {"does not load", "new"}
    assert seen[-1] == "new"
    seen.clear()
    export(tmp_path, models[1])
    assert set(seen) == {"new"}


def test_small_files_come_from_the_hubs_cache(tmp_path, torch):
    taken = ["tokenizer.json", "tokenizer.model", "additional_chat_templates/tools.jinja", "modeling_x.py"]
    left = [
        "model.safetensors",
        "pytorch_model.bin.index.json",
        "optimizer.pt",
        "rng_state_0.pth",
        ".git/HEAD",
    ]
    left += ["training_args.bin", "trainer_state.json", "adapter_config.json", "onnx/model.json"]
    (tmp_path / "blobs").mkdir()
    for number, name in enumerate([*taken, *left, "config.json"]):
        (blob := tmp_path / "blobs" / str(number)).write_text(json.dumps({"name": name}))
        (link := tmp_path / "snapshot" / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(blob)
    model, out = tiny_lm(), tmp_path / "out"
    tk.save(tmp_path / "c", model)
    assert main(["convert", str(tmp_path / "c"), str(out), "--with", str(tmp_path / "snapshot")]) == 0
    for name in taken:
        assert json.loads((out / name).read_text()) == {"name": name}
        assert not (out / name).is_symlink()
    assert [name for name in left if (out / name).exists()] == ["model.safetensors"]
    assert torch.equal(logits_of(loaded(out)), logits_of(model))


def test_a_config_from_a_folder_gets_the_weights_dtype(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"dtype": "float32", "text": {"model_type": "a", "dtype": "float32"}}'
    )
    export(tmp_path / "out", {"w": np.ones((2, 2), "f2")}, files_from=tmp_path)
    assert config_in(tmp_path / "out") == {
        "dtype": "float16",
        "text": {"model_type": "a", "dtype": "float16"},
    }


def test_a_folder_that_cannot_give_its_files_is_refused(tmp_path, monkeypatch):
    def refused(error, reason):
        with pytest.raises(error, match=reason):
            export(tmp_path / "out", {"w": np.ones(1)}, files_from=folder)
        assert not (tmp_path / "out").exists()

    folder = tmp_path / "from"
    refused(tk.NotFoundError, "no folder")
    (folder / "snapshots").mkdir(parents=True)
    refused(tk.NotFoundError, "snapshots/")
    (folder / "vocab.txt").symlink_to(tmp_path / "words")
    refused(tk.NotFoundError, "link to nothing")
    (tmp_path / "words").write_text("a b c")
    monkeypatch.setattr(side_files, "MOST_FILE_BYTES", 4)
    refused(tk.UnsupportedError, "the limit")
    with pytest.raises(ValueError, match="--with"):
        tk.save(tmp_path / "w.npz", {"w": np.ones(1)}, files_from=folder)


@pytest.mark.parametrize("note", [3, {}, {"library": "peft", "counts": {"a": "b"}}])
def test_a_malformed_record_is_damage(path, note):
    tk.save(path, {"w": np.ones(1)})
    encoded = plain.encode(note)
    rewrite_manifest(path, lambda manifest: manifest["nodes"][0].update(notes={"pretrained": encoded}))
    with pytest.raises(tk.CorruptError, match="malformed"):
        export(path.parent / "out", tk.open(path))


@pytest.mark.processes
def test_a_stored_model_is_exported_without_any_framework(tmp_path):
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["torch", "transformers", "peft", "diffusers", "safetensors"]))
        import tensorkeep as tk
        source = tk.open(sys.argv[1]).ema()
        for name in ("model", "adapted"):
            tk.save(f"{sys.argv[2]}/{name}", source.select(name), format="huggingface")
    """
    run_python(code, ROOT / "tests/data/version-1/pretrained", tmp_path)
    assert config_in(tmp_path / "model")["architectures"] == ["GPT2LMHeadModel"]
    weights = tk.load(tmp_path / "model")
    assert "lm_head.weight" not in weights
    assert weights["transformer.wte.weight"].tolist() == [[0.5] * 2] * 3
    assert [key for key in tk.open(tmp_path / "adapted") if "lora" in key] == [
        f"base_model.model.0.lora_{each}.weight" for each in "AB"
    ]


def _save_sharded(rank, folder):
    import peft
    from torch.distributed.fsdp import fully_shard

    model = tiny_lm(tie_word_embeddings=True)
    adapted = peft.get_peft_model(tiny_lm(), peft.LoraConfig(r=2, init_lora_weights=False))
    for each in (model, adapted.base_model.model.model.layers[0], adapted):
        fully_shard(each)
    tk.save(folder, {"model": model, "adapted": adapted}, distributed=True)


@pytest.mark.slow
@pytest.mark.processes
def test_a_sharded_model_is_exported_under_its_own_class(tmp_path, torch):
    peft = pytest.importorskip("peft")
    on_ranks(2, _save_sharded, tmp_path / "c")
    for name in ("model", "adapted"):
        export(tmp_path / name, tk.open(tmp_path / "c").select(name))
    assert config_in(tmp_path / "model")["architectures"] == ["LlamaForCausalLM"]
    assert torch.equal(logits_of(loaded(tmp_path / "model")), logits_of(tiny_lm(tie_word_embeddings=True)))
    expected = peft.get_peft_model(tiny_lm(), peft.LoraConfig(r=2, init_lora_weights=False))
    assert torch.equal(
        logits_of(peft.PeftModel.from_pretrained(tiny_lm(), tmp_path / "adapted")), logits_of(expected)
    )
