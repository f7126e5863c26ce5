"""The mixin with what fine-tunes have: quantized bases, early stopping, a best model, and trl's trainers."""

import os
import shutil

import pytest
import torch
from tiny_models import byte_tokenizer, tiny_gpt, tiny_lm
from trainers import (
    ROWS,
    Stock,
    assert_same_run,
    assert_same_weights,
    crashed,
    logs_of,
    on,
    trained,
    transformers,
    with_lora,
)

import tensorkeep as tk
from tensorkeep.integrations import TrainerMixin

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.slow

EVALUATING = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
# The loss falls, so the first checkpoint stays the best.
FIRST_IS_BEST = EVALUATING | {"load_best_model_at_end": True, "greater_is_better": True}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=260, attention_dropout=0.1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def quantized(base, kind):
    if kind == "torchao":
        config = transformers.TorchAoConfig(
            pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig()
        )
    else:
        pytest.importorskip("bitsandbytes")
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_use_double_quant=kind == "nested"
        )
    return transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=config)


def with_adapter(model, **settings):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], **settings))


@pytest.mark.parametrize("kind", ["torchao", "4 bits", "nested"])
def test_adapter_on_a_quantized_base_resumes_after_an_evaluation(tmp_path, base, kind):
    options = EVALUATING | {"model": lambda: with_adapter(quantized(base, kind)), "max_steps": 6}
    whole = trained(tmp_path / "a", load_best_model_at_end=True, **options)
    resumed = trained(
        tmp_path / "b", resume=tmp_path / "a/checkpoint-2", load_best_model_at_end=True, **options
    )
    assert logs_of(resumed) == logs_of(whole)
    adapters = [peft.get_peft_model_state_dict(each.model) for each in (whole, resumed)]
    torch.testing.assert_close(*adapters, rtol=0, atol=0)


def test_4_bit_weights_restore_whether_or_not_the_model_has_been_evaluated(tmp_path, base):
    saved, fresh = quantized(base, "4 bits").eval(), quantized(base, "4 bits").eval()
    with torch.no_grad():
        expected = saved(ROWS[0]["input_ids"][None]).logits
        tk.save(tmp_path / "a", saved)
        tk.restore(tmp_path / "a", fresh)
        assert torch.equal(fresh(ROWS[0]["input_ids"][None]).logits, expected)


def test_new_head_needs_no_seed(tmp_path, base):
    def model(seed):
        torch.manual_seed(seed)
        found = transformers.AutoModelForSequenceClassification.from_pretrained(base, pad_token_id=259)
        return with_adapter(found, task_type="SEQ_CLS")

    rows = [row | {"labels": int(row["labels"][0]) % 2} for row in ROWS]
    whole = trained(tmp_path / "a", model=lambda: model(1), data=lambda: rows)
    resume = tmp_path / "a/checkpoint-6"
    assert_same_run(trained(tmp_path / "b", resume=resume, model=lambda: model(2), data=lambda: rows), whole)


def test_adapter_with_another_alpha_is_refused(tmp_path):
    crashed(tmp_path, 5, model=lambda: with_lora(tiny_gpt(), lora_alpha=8))
    with pytest.raises(tk.MismatchError, match="lora_alpha of the adapter 'default' was 8, and is now 32"):
        trained(tmp_path, resume=True, model=lambda: with_lora(tiny_gpt(), lora_alpha=32))


def test_early_stopping_keeps_its_patience_and_stays_stopped(tmp_path):
    def options(patience=2):
        return EVALUATING | {"callbacks": [transformers.EarlyStoppingCallback(patience, 10.0)]}

    whole = trained(tmp_path / "a", **options())
    assert whole.state.global_step == 6
    crashed(tmp_path / "b", 5, **options())
    for _ in range(2):
        assert_same_run(trained(tmp_path / "b", resume=True, **options()), whole)
    assert trained(tmp_path / "b", resume=True, **options(patience=3)).state.global_step == 8


def test_best_model_is_found_after_the_run_has_moved(tmp_path):
    whole = trained(tmp_path / "a", **FIRST_IS_BEST)
    os.rename(tmp_path / "a", tmp_path / "b")
    trained(tmp_path / "a", learning_rate=0.3, **FIRST_IS_BEST)
    assert_same_weights(trained(tmp_path / "b", resume=True, **FIRST_IS_BEST).model, whole.model)
    shutil.rmtree(tmp_path / "b/checkpoint-2")
    with pytest.warns(UserWarning, match="best checkpoint so far"):
        assert trained(tmp_path / "b", resume=True, **FIRST_IS_BEST).state.best_model_checkpoint is None


def test_best_model_may_be_a_stock_checkpoint_with_converted_weights(tmp_path):
    options = FIRST_IS_BEST | {"model": lambda: tiny_lm(0, "mixtral", vocab_size=257, num_local_experts=2)}
    crashed(tmp_path / "a", 5, Stock, **options)
    resumed = trained(tmp_path / "a", resume=True, **options)
    assert_same_weights(resumed.model, trained(tmp_path / "b", **options).model)


def test_best_model_is_refused_if_its_base_has_changed_since(tmp_path):
    transformers.set_seed(0)
    model = with_lora(tiny_gpt())
    weight = model.base_model.model.transformer.ln_f.weight
    change = on("on_step_end", lambda _, state, __: weight.data.mul_(1 + (state.global_step == 9) / 1000))
    with pytest.raises(tk.MismatchError, match="ln_f/weight"):
        trained(tmp_path, model=lambda: model, callbacks=[change], **FIRST_IS_BEST)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("second", shutil.rmtree),
        ("second/adapter_model.safetensors", lambda path: os.truncate(path, 100)),
        ("adapter_config.json", lambda path: os.truncate(path, 100)),
        ("rng_state.pth", lambda path: path.rename(path.with_name("rng_state_0.pth"))),
    ],
)
def test_stock_checkpoint_that_lacks_a_part_is_passed_over(tmp_path, name, harm):
    def model():
        found = with_lora(tiny_gpt())
        found.add_adapter("second", found.peft_config["default"])
        found.set_adapter("second")
        return found

    whole = trained(tmp_path / "a", Stock, model=model)
    harm(tmp_path / "a/checkpoint-10" / name)
    with pytest.warns(UserWarning, match="Passing over checkpoint-10"):
        assert_same_weights(trained(tmp_path / "a", resume=True, model=model).model, whole.model)


def test_stock_trainer_cannot_go_on_without_the_optimizer(tmp_path):
    crashed(tmp_path, 5)
    with pytest.raises(Exception, match="Resume_this_checkpoint_with_TrainerMixin"):
        trained(tmp_path, Stock, resume=True)


def test_saving_the_same_model_into_its_checkpoint_keeps_that_whole(tmp_path):
    trained(tmp_path).save_model(tmp_path / "checkpoint-10")
    assert tk.verify(tmp_path) is None


@pytest.mark.processes
@pytest.mark.filterwarnings("ignore:.*persistent workers")
@pytest.mark.parametrize(("step", "options"), [(2, EVALUATING), (5, {"save_strategy": "epoch"})])
def test_persistent_workers_do_not_shift_the_dropout(tmp_path, step, options):
    options = options | {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    whole = trained(tmp_path / "a", **options)
    assert_same_run(trained(tmp_path / "b", resume=tmp_path / f"a/checkpoint-{step}", **options), whole)


@pytest.mark.parametrize("name", ["DPO", "GRPO"])
def test_synced_reference_and_unused_generations_come_back(tmp_path, base, name):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    columns = {"prompt": [f"Line {number}" for number in range(12)]}
    if name == "DPO":
        columns |= {"chosen": [" yes"] * 12, "rejected": [" no"] * 12}
        parts, options = {}, {"sync_ref_model": True, "ref_model_sync_steps": 2}
    else:
        parts = {"reward_funcs": lambda completion_ids, **_: [float(ids[0]) for ids in completion_ids]}
        options = {"num_generations": 2, "num_iterations": 2, "max_completion_length": 3}
    options |= {
        "cls": type("Mixed", (TrainerMixin, getattr(trl, f"{name}Trainer")), {}),
        "kind": getattr(trl, f"{name}Config"),
        "model": lambda: transformers.AutoModelForCausalLM.from_pretrained(base),
        "data": lambda: datasets.Dataset.from_dict(columns),
        "parts": lambda: parts | {"processing_class": byte_tokenizer(), "eval_dataset": None},
        "bf16": False,
        "max_steps": 5,
        "save_steps": 3,
    }
    whole = trained(tmp_path / "a", **options)
    assert_same_run(trained(tmp_path / "b", resume=tmp_path / "a/checkpoint-3", **options), whole)
