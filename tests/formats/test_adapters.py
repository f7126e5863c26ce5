"""An adapter goes from peft's files into a model, and from a model into such files, exactly or not at all."""

import json
import os
import warnings

import pytest
from tiny_models import logits_of, tiny_lm

import tensorkeep as tk
from tensorkeep.cli import main

torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")

pytestmark = [pytest.mark.on_host, pytest.mark.filterwarnings("ignore:::peft")]

TARGETS = {"target_modules": ["q_proj", "v_proj"]}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
KINDS = {
    "lora": ("LoraConfig", {"r": 2, **TARGETS}),
    "dora": ("LoraConfig", {"r": 2, "use_dora": True, **TARGETS}),
    "copies": ("LoraConfig", {"r": 2, "modules_to_save": ["lm_head", "norm"], **TARGETS}),
    "biases": ("LoraConfig", {"r": 2, "bias": "all", "modules_to_save": ["k_proj"], **TARGETS}),
    "embeddings": ("LoraConfig", {"r": 2, "target_modules": ["embed_tokens", "q_proj"]}),
    "tokens": ("LoraConfig", {"r": 2, "trainable_token_indices": [2, 3], **TARGETS}),
    "only tokens": ("TrainableTokensConfig", {"token_indices": [2, 3]}),
    "adalora": ("AdaLoraConfig", {"init_r": 2, "target_r": 1, "total_step": 9, **TARGETS}),
    "ia3": ("IA3Config", {"feedforward_modules": [], **TARGETS}),
    "loha": ("LoHaConfig", {"r": 2, **TARGETS}),
    "lokr": ("LoKrConfig", {"r": 2, **TARGETS}),
    "oft": ("OFTConfig", {"oft_block_size": 4, **TARGETS}),
    "fourier": ("FourierFTConfig", {"n_frequency": 4, **TARGETS}),
    "norms": ("LNTuningConfig", {"target_modules": ["norm"]}),
    "prompt": ("PromptTuningConfig", PROMPT),
    "prefix": ("PrefixTuningConfig", PROMPT),
}


def base(**settings):
    return tiny_lm(attention_bias=True, **settings)


def config_of(kind="lora", **settings):
    name, usual = KINDS[kind]
    return getattr(peft, name)(**usual | settings)


def trained(model, seed):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for each in model.parameters():
            if each.requires_grad:
                each += 0.1 * torch.randn(each.shape, generator=generator)
    return model


def adapted(seed, kind="lora", model=None, name="default", **settings):
    return trained(peft.get_peft_model(model or base(), config_of(kind, **settings), name), seed)


def assert_loads(folder, model, onto=None):
    assert torch.equal(logits_of(peft.PeftModel.from_pretrained(onto or base(), folder)), logits_of(model))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_tied", [False, True])
def test_each_method_goes_both_ways(tmp_path, kind, is_tied, caplog):
    def build(seed, name="default"):
        return adapted(seed, kind, base(tie_word_embeddings=is_tied), name)

    model = build(1)
    model.save_pretrained(tmp_path / "theirs")
    for fill, fresh in [(tk.restore, build(2)), (tk.warm_start, build(3, "mlp"))]:
        assert not fill(tmp_path / "theirs", fresh).missing
        assert torch.equal(logits_of(fresh), logits_of(model))
    assert not [each.message for each in caplog.records if each.name == "tensorkeep"]

    tk.save(tmp_path / "c", {"model": model, "step": 1})
    tk.save(tmp_path / "ours", tk.open(tmp_path / "c").select("model"), format="huggingface")
    assert sorted(os.listdir(tmp_path / "ours")) == ["adapter_config.json", "adapter_model.safetensors"]
    assert_loads(tmp_path / "ours", model, base(tie_word_embeddings=is_tied))
    if kind in ("lora", "dora", "copies", "ia3", "prompt"):
        assert set(tk.open(tmp_path / "ours")) == set(tk.open(tmp_path / "theirs"))


@pytest.mark.parametrize("safe", [True, False])
def test_every_restore_takes_a_file_or_a_folder(tmp_path, safe):
    model = adapted(1)
    model.save_pretrained(tmp_path / "a", safe_serialization=safe)
    file = tmp_path / "a" / ("adapter_model.safetensors" if safe else "adapter_model.bin")
    tk.save(tmp_path / "bare.safetensors", peft.get_peft_model_state_dict(model))
    tk.save(tmp_path / "native", tk.open(file))
    for source in (file, tmp_path / "bare.safetensors", tmp_path / "native"):
        fresh = [adapted(2) for _ in range(4)]
        tk.restore(source, torch.nn.DataParallel(fresh[0]))
        tk.restore(source, fresh[1], strict=False).assert_consumed()
        tk.warm_start(source, {"model": fresh[2]}, assignment_map={"/": "model/"})
        fresh[3] = tk.load(source, like=fresh[3])
        assert all(torch.equal(logits_of(each), logits_of(model)) for each in fresh)


def test_injected_adapters_go_both_ways(tmp_path):
    model, fresh = base(), base()
    for seed, each in enumerate((model, fresh)):
        each.add_adapter(config_of())
        trained(each, seed)
    tk.save(tmp_path, model, format="huggingface")
    assert_loads(tmp_path, model)
    tk.restore(tmp_path, fresh)
    assert torch.equal(logits_of(fresh), logits_of(model))


def test_several_adapters_get_the_folders_that_peft_gives_them(tmp_path):
    def build(seed):
        model = adapted(seed, "copies")
        model.add_adapter("other", config_of(r=3))
        model.set_adapter("other")
        return trained(model, seed)

    model, fresh = build(1), build(2)
    tk.save(tmp_path, model, format="huggingface")
    with pytest.raises(tk.MismatchError, match="other"):
        tk.restore(tmp_path, fresh)
    for name, folder in [("other", tmp_path / "other"), ("default", tmp_path)]:
        model.set_adapter(name), fresh.set_adapter(name)
        assert_loads(folder, model)
        tk.warm_start(folder, fresh)
        assert torch.equal(logits_of(fresh), logits_of(model))


@pytest.mark.parametrize(
    "change", [{"lora_alpha": 32}, {"use_rslora": True}, {"alpha_pattern": {"q_proj": 1}}]
)
def test_weights_that_would_be_read_otherwise_are_refused(tmp_path, change):
    model, fresh = adapted(1), adapted(2, **change)
    model.save_pretrained(tmp_path / "files")
    tk.save(tmp_path / "c", model)
    before = logits_of(fresh)
    for source in (tmp_path / "files", tmp_path / "c"):
        for fill in (tk.restore, tk.warm_start):
            with pytest.raises(tk.MismatchError, match=f"{next(iter(change))} of the adapter 'default' was"):
                fill(source, fresh)
    assert torch.equal(logits_of(fresh), before)
    tk.restore(tmp_path / "c", fresh, skip="lora_")
    tk.restore(tmp_path / "c", fresh, settings="live")
    torch.testing.assert_close(fresh.state_dict(), model.state_dict())
    tk.restore(tmp_path / "c", adapted(2, lora_dropout=0.5))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"target_modules": ["q_proj"]}, "v_proj"), ({"init_lora_weights": "olora"}, "init_lora_weights")],
)
@pytest.mark.parametrize("fill", [tk.restore, tk.warm_start])
def test_files_of_another_adapter_are_refused(tmp_path, settings, reason, fill):
    adapted(1).save_pretrained(tmp_path)
    with pytest.raises(tk.MismatchError, match=reason):
        fill(tmp_path, adapted(2, **settings))


def test_a_damaged_config_stops_only_what_needs_it(tmp_path):
    adapted(1).save_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"r": 2')
    assert len(tk.load(tmp_path)) == 4
    with pytest.raises(tk.MismatchError, match="is damaged"):
        tk.restore(tmp_path, adapted(2))
    with pytest.raises(tk.UnsupportedError, match="is damaged"):
        tk.save(tmp_path / "out", tk.open(tmp_path), format="huggingface")


def test_a_run_does_not_resume_with_another_alpha(tmp_path):
    with tk.CheckpointManager(tmp_path) as manager:
        manager.save(1, {"model": adapted(1)})
        with pytest.raises(tk.MismatchError, match="was 8, and is now 16"):
            manager.resume({"model": adapted(2, lora_alpha=16)})
        assert manager.resume({"model": adapted(2, lora_alpha=16)}, settings="live") == 1


def test_what_renaming_cannot_give_is_refused(tmp_path):
    configs = [peft.PromptEncoderConfig(encoder_hidden_size=4, **PROMPT), peft.VeraConfig(r=2, **TARGETS)]
    for config in configs:
        model = peft.get_peft_model(base(), config)
        model.save_pretrained(tmp_path / "theirs")
        with pytest.raises(tk.MismatchError, match="Load them with peft"):
            tk.warm_start(tmp_path / "theirs", model)
        with pytest.raises(tk.UnsupportedError, match="save_pretrained"):
            tk.save(tmp_path / "ours", model, format="huggingface")
        tk.save(tmp_path / "c", model)
        tk.restore(tmp_path / "c", model)
    assert not (tmp_path / "ours").exists()


@pytest.mark.parametrize("kind", ["lora", "dora", "embeddings"])
def test_a_merged_adapter_counts_once(tmp_path, kind):
    model = adapted(1, kind)
    model.merge_adapter()
    tk.save(tmp_path / "a", model, format="huggingface")
    assert_loads(tmp_path / "a", adapted(1, kind))
    with pytest.raises(tk.MismatchError, match="Unmerge"):
        tk.restore(tmp_path / "a", model)
    whole = model.merge_and_unload()
    tk.save(tmp_path / "b", whole, format="huggingface")
    assert torch.equal(logits_of(type(whole).from_pretrained(tmp_path / "b")), logits_of(whole))
    with pytest.raises(tk.UnsupportedError, match="a folder of its own"):
        tk.save(tmp_path / "b", adapted(1, kind), format="huggingface")


def test_trained_weights_of_the_base_go_along(tmp_path):
    def build(seed):
        model = adapted(0)
        model.base_model.model.model.layers[0].self_attn.q_proj.base_layer.requires_grad_()
        return trained(model, seed)

    model, fresh = build(1), build(2)
    tk.save(tmp_path / "a", model, format="huggingface")
    assert_loads(tmp_path / "a", model)
    tk.restore(tmp_path / "a", fresh)
    assert torch.equal(logits_of(fresh), logits_of(model))
    model.save_pretrained(tmp_path / "without")
    with pytest.raises(tk.MismatchError, match="base_layer"):
        tk.restore(tmp_path / "without", fresh)
    model.merge_adapter()
    with pytest.raises(tk.UnsupportedError, match="count twice"):
        tk.save(tmp_path / "b", model, format="huggingface")


@pytest.mark.parametrize("is_published", [True, False])
def test_resized_embeddings_go_along(tmp_path, is_published):
    def resized(seed):
        model = base()
        if is_published:
            model.save_pretrained(tmp_path / "base")
            model = type(model).from_pretrained(tmp_path / "base")
        torch.manual_seed(seed)
        model.resize_token_embeddings(40, mean_resizing=False)
        return model

    model = adapted(1, model=resized(1))
    tk.save(tmp_path / "ours", model, format="huggingface")
    assert_loads(tmp_path / "ours", model, resized(2))
    model.save_pretrained(tmp_path / "theirs", save_embedding_layers=True)
    tk.restore(tmp_path / "theirs", fresh := adapted(2, model=resized(2)))
    assert torch.equal(logits_of(fresh), logits_of(model))


def test_running_statistics_go_along(tmp_path):
    def net():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))

    model, inputs = adapted(1, model=net(), target_modules=["0"]), torch.arange(8.0).reshape(4, 2)
    model(inputs)
    tk.save(tmp_path, model, format="huggingface")
    assert torch.equal(peft.PeftModel.from_pretrained(net(), tmp_path).eval()(inputs), model.eval()(inputs))


def test_the_command_exports_an_adapter_without_its_base(tmp_path, capsys):
    model = adapted(1)
    tk.save(tmp_path / "c", {"model": model})
    convert = ["convert", str(tmp_path / "c"), str(tmp_path / "out"), "--format", "huggingface"]
    assert main(convert) == 2
    assert "--select model" in capsys.readouterr().err
    assert main([*convert, "--select", "model", "--keep", "q_proj/lora_"]) == 2
    assert "only 2 are left" in capsys.readouterr().err
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert main([*convert, "--select", "model", "--keep", "lora_", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["keys"] == 4
    assert_loads(tmp_path / "out", model)
    tk.save(tmp_path / "again", tk.open(tmp_path / "out").cast("f64"), format="huggingface")
    assert_loads(tmp_path / "again", model)
