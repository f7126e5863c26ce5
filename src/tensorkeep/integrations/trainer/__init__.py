"""A mixin that gives Hugging Face's `Trainer` checkpoints that survive a crash.

    private.py   overrides the Trainer's methods, and so has all the private names of transformers
    call.py      keeps track of one call of `train`
    progress.py  follows the loop through its epochs and batches, and puts it back there
    saving.py    writes a `checkpoint-N` in the background, and deletes old ones
    weights.py   decides which of the model's tensors need not be stored with the state
    resuming.py  finds the newest whole checkpoint, and restores it
    callbacks.py brings the callbacks back to where they were

`catalog/trainer/` has the folders themselves.
"""

from __future__ import annotations

from typing import Any


class TrainerMixin:
    """Makes a `transformers.Trainer` save durably in the background, and resume exactly after any crash.

    Derive a class from it and from `Trainer`, or from any subclass such as trl's `SFTTrainer`. A folder
    `checkpoint-N` then appears whole or not at all, all of it is checksummed, and `from_pretrained` still
    loads it. `train(resume_from_checkpoint=True)` takes the newest whole checkpoint, passes over damage with
    a warning, and starts anew if there is none. `TrainingArguments` keep their meaning.

    Raises:
        UnsupportedError: From `train`, before anything is trained: with DeepSpeed, FSDP1, XLA or
            `save_on_each_node`, or for a checkpoint that was saved with `save_only_model`.
        CorruptError: From `train`, if the checkpoint that it was given is damaged, or all are.
        MismatchError: From `train`, if the checkpoint is of another model, optimizer or dataset.

    Example:
        >>> import torch, transformers
        >>> from tensorkeep.integrations import TrainerMixin
        >>> class Trainer(TrainerMixin, transformers.Trainer): ...
        >>> config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1)
        >>> rows = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 4
        >>> args = transformers.TrainingArguments("out", max_steps=4, save_steps=2, use_cpu=True)
        >>> trainer = Trainer(transformers.GPT2LMHeadModel(config), args, train_dataset=rows)
        >>> trainer.remove_callback(transformers.ProgressCallback)
        >>> trainer.train(resume_from_checkpoint=True).global_step
        4
        >>> tk.verify("out")
    """

    def __init_subclass__(cls, **options: Any) -> None:
        """Puts the mixin's methods just above `Trainer`'s own, and beneath those of all other bases.

        A subclass that extends a method of the Trainer then extends ours, wherever it stands among the bases.
        """
        super().__init_subclass__(**options)
        from transformers import Trainer

        from tensorkeep.integrations.trainer.private import TrainerOverrides

        if issubclass(cls, Trainer) and not issubclass(cls, TrainerOverrides):
            bases = [base for base in cls.__bases__ if base is not Trainer]
            cls.__bases__ = (*bases, TrainerOverrides)
