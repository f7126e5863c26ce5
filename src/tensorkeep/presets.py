"""Ready-made views for well-known checkpoints. They use only the public interface, so copy and adapt them."""

import re

from tensorkeep import api
from tensorkeep.errors import MismatchError
from tensorkeep.source.source import Source
from tensorkeep.storage import PathLike, StorageOptions

__all__ = ["bert"]

_BERT_TRAINING_STATE = r"(^|/)(global_step|adam_m|adam_v|AdamWeightDecayOptimizer(_1)?)$"
_BERT_NAMES = [
    (r"/layer_(\d+)/", r"/layer/\1/"),
    (r"^output_(?=weights$|bias$)", "classifier/output_"),  # the heads of run_classifier.py and run_squad.py
    (r"^cls/squad/", "qa_outputs/"),
    (r"/(kernel|gamma|output_weights)$", "/weight"),
    (r"/(beta|output_bias)$", "/bias"),
    (r"_embeddings$", "_embeddings/weight"),
    (r"/", "."),
]


def bert(source: PathLike | Source, *, storage_options: StorageOptions = None) -> Source:
    """Returns a view of an original TensorFlow BERT with the names and layouts of `transformers`.

    The optimizer's state is dropped. The original's `gelu` is what `transformers` calls `gelu_new`.

    Args:
        source: The checkpoint's path or URL, or an open `Source`.
        storage_options: Credentials and settings for a URL.

    Returns:
        A lazy `Source`, for `warm_start`, `restore` or `save`.

    Raises:
        NotFoundError: If there is no checkpoint at that path.
        MismatchError: If the checkpoint is not such a BERT.

    Example:
        >>> bert = {"embeddings": {"word_embeddings": np.ones((9, 4))}, "pooler": {"kernel": np.ones((4, 2))}}
        >>> tk.save("checkpoint", {"bert": bert, "global_step": np.array(5)})
        >>> {key: entry.shape for key, entry in tk.presets.bert("checkpoint").items()}
        {'bert.embeddings.word_embeddings.weight': (9, 4), 'bert.pooler.weight': (2, 4)}
    """
    view = source if isinstance(source, Source) else api.open(source, storage_options=storage_options)
    if "bert/embeddings/word_embeddings" not in view:
        raise MismatchError(
            f"{view!r} is no original TensorFlow BERT: it lacks 'bert/embeddings/word_embeddings'. Check the "
            "path, or map its keys with rename()."
        )
    if _has(view, _BERT_TRAINING_STATE):
        view = view.drop(_BERT_TRAINING_STATE)
    view = view.transpose(r"/kernel$")
    for pattern, replacement in _BERT_NAMES:
        if _has(view, pattern):
            view = view.rename(pattern, replacement)
    return view


def _has(source: Source, pattern: str) -> bool:
    return any(re.search(pattern, key) for key in source)
