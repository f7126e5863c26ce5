"""The `output_dir` of Hugging Face's Trainer, with its folders `checkpoint-N`.

One that `TrainerMixin` has written holds the stock Trainer's files for the model, a checkpoint in our own
format for the rest, and a record with the checksums of all. docs/format.md describes it.
"""
