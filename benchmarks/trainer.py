"""Measures the training time that a save costs Hugging Face's Trainer, with and without `TrainerMixin`.

One trainer of each kind runs in turn. It saves at every tenth step. The time lost is that of the five steps
from the save on, less that of the five before, so it includes what a background save takes from training.
"""

import argparse
import os
import tempfile
import time
from statistics import median

import torch
import transformers

from tensorkeep.integrations import TrainerMixin

PERIOD = 10


class Keeping(TrainerMixin, transformers.Trainer): ...


class Clock(transformers.TrainerCallback):
    """Notes when each step ends, which is just before its save, and when each begins."""

    def __init__(self) -> None:
        self.begins, self.ends = [], []

    def on_step_begin(self, args, state, control, **others) -> None:
        self.begins.append(time.perf_counter())

    def on_step_end(self, args, state, control, **others) -> None:
        self.ends.append(time.perf_counter())
        if (state.global_step + PERIOD // 2) % PERIOD == 0:
            saved = state.global_step - PERIOD // 2
            if saved and not os.path.isdir(f"{args.output_dir}/checkpoint-{saved}"):
                raise SystemExit(
                    "A save took over five steps, so its cost would be missed. Use longer steps."
                )


def cut_model(name: str, layers: int, words: int) -> transformers.PreTrainedModel:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, n_layer=layers)
    model.resize_token_embeddings(words)
    return model


def measure(cls: type, options: argparse.Namespace) -> tuple[list[float], list[float], float, int]:
    """Returns the seconds lost to each save and held by it, those of a step, and a checkpoint's bytes."""
    rows = torch.randint(options.words, (256, 64), generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        steps, clock = PERIOD * options.saves + PERIOD // 2, Clock()
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps + 1,
            save_steps=PERIOD,
            save_total_limit=1,
            per_device_train_batch_size=4,
            disable_tqdm=True,
        )
        trainer = cls(
            cut_model(options.model, options.layers, options.words),
            arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in rows],
            data_collator=transformers.default_data_collator,
            processing_class=transformers.AutoTokenizer.from_pretrained(options.model),
            callbacks=[clock],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        size = sum(os.path.getsize(f"{top}/{name}") for top, _, names in os.walk(folder) for name in names)
    os.sync()  # What the stock Trainer has left unwritten must not be charged to the next.
    ends, half = clock.ends, PERIOD // 2
    saves = range(PERIOD - 1, steps, PERIOD)
    lost = [(ends[at + half] - ends[at]) - (ends[at] - ends[at - half]) for at in saves]
    held = [clock.begins[at + 1] - ends[at] for at in saves]
    return lost, held, median((ends[at] - ends[at - half]) / half for at in saves), size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--words", type=int, default=12_000)
    parser.add_argument("--saves", type=int, default=5)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="of training")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    found = {}
    for name, cls in {"stock": transformers.Trainer, "tensorkeep": Keeping}.items():
        lost, held, step, size = measure(cls, options)
        found[name] = median(lost), median(held)
        print(f"{name}: {size / 1e6:.0f} MB, a step takes {1000 * step:.0f} ms")
        for title, seconds in {"lost": lost, "held": held}.items():
            print(f"  ms {title}: {[round(1000 * each) for each in seconds]}")
    lost, held = (ours / stock for ours, stock in zip(found["tensorkeep"], found["stock"], strict=True))
    print(f"Of the stock Trainer's: time lost {lost:.2f}, loop held {held:.2f}")


if __name__ == "__main__":
    main()
