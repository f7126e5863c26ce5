"""Fine-tunes a pretrained language model with LoRA and trl's SFTTrainer, on Python's reference manual.

Run it again after any crash, and it goes on exactly. At the end it exports the adapter, and generates text
with that export. It needs `trl` and `peft`, and downloads the model on first use.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import trl
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback, set_seed

import tensorkeep as tk
from tensorkeep.integrations import TrainerMixin


class SFTTrainer(TrainerMixin, trl.SFTTrainer): ...


class PrintSteps(TrainerCallback):
    def on_log(self, args, state, control, logs, **others):
        if "loss" in logs:
            print(f"step {state.global_step} of {state.max_steps}, loss {logs['loss']:.4f}", flush=True)


def train(directory: str, model_name: str, steps: int, save_every: int) -> None:
    set_seed(0)
    paragraphs = [" ".join(each.split()) for each in topics["specialnames"].split("\n\n") if len(each) > 200]
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(model_name),
        trl.SFTConfig(
            directory,
            max_steps=steps,
            save_steps=save_every,
            save_total_limit=2,
            per_device_train_batch_size=4,
            max_length=32,
            learning_rate=1e-3,
            logging_steps=1,
            bf16=False,
            disable_tqdm=True,
        ),
        train_dataset=Dataset.from_dict({"text": paragraphs}),
        peft_config=LoraConfig(r=8, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM"),
        callbacks=[PrintSteps()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train(resume_from_checkpoint=True)


def export_and_generate(directory: str, model_name: str) -> None:
    # From a shell: tensorkeep convert RUN EXPORT --select model --with RUN/checkpoint-N
    export, last = f"{Path(directory)}-adapter", next(Path(directory).glob("checkpoint-*"))
    with tk.open(directory) as run:
        tk.save(export, run.select("model"), format="huggingface", files_from=last)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_name), export)
    tokenizer = AutoTokenizer.from_pretrained(export)
    tokens = model.generate(**tokenizer("Called when the instance", return_tensors="pt"), max_new_tokens=16)
    print(f"generated {tokenizer.decode(tokens[0])!a}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--model", dest="model_name", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--save-every", type=int, default=5)
    options = parser.parse_args()
    train(**vars(options))
    export_and_generate(options.directory, options.model_name)
