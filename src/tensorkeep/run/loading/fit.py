"""Decides whether a stored position in the data fits the live loader, and adapts it to other ranks.

`loader` is the wrapped iterable, and `stored` is a state from `ResumableLoader.state_dict`.
"""

from typing import Any

from tensorkeep.run.loading.noted import PLACE
from tensorkeep.run.loading.options import has_persistent_workers, is_in_order, sizes_of, worker_count
from tensorkeep.run.loading.parts import common_order, is_stream
from tensorkeep.run.loading.replay import SKIP_IT
from tensorkeep.tree.entry import Value
from tensorkeep.tree.nodes import Branch, Node


def mismatch(loader: Any, stored: dict[Any, Any]) -> str | None:
    """Returns why going on would repeat some samples and miss others, or `None` if it would not."""
    if not stored.get("batches"):
        return None
    for name, live in sizes_of(loader).items():
        if stored.get(name) != live:
            return (
                f"it was saved in mid-epoch with the {name} {stored.get(name)}, and now has {live}. Use the "
                "same data and batch size"
            )
    if stored["batches"] == stored.get("length"):
        return None
    before, now = stored.get("workers", 0), worker_count(loader)
    if is_stream(loader) and max(before, 1) != max(now, 1):
        return (
            f"it was saved in mid-epoch with {before} workers, and now has {now}, which gives a stream "
            f"another order. Use {before} workers, or {SKIP_IT}"
        )
    if PLACE in stored and not (stored[PLACE]["in_order"] and is_in_order(loader)):
        return (
            "it was saved in mid-epoch, and with in_order=False timing decides which batches are done. Use "
            f"in_order=True throughout, resume from the end of an epoch, or {SKIP_IT}"
        )
    return None


def inexactness(loader: Any, stored: dict[str, Any], *, is_mid_epoch: bool) -> str | None:
    """Returns why a resume that can go on may still give other batches, or `None` if it is exact."""
    # `mismatch` refuses this case, unless the checkpoint lacks the note that it goes by.
    if is_mid_epoch and not is_in_order(loader):
        return "with in_order=False, timing decides the order of the batches"
    if stored["workers"] != worker_count(loader):
        return f"its {stored['workers']} workers are now {worker_count(loader)}, so augmentation will differ"
    if has_persistent_workers(loader) and stored["epoch"]:
        return "persistent workers carry their generators across epochs, so random augmentation will differ"
    return None


def regrouped(loader: Any, first: Branch) -> tuple[Node, str]:
    """Returns the state for another number of ranks, made from the first stored rank's, and a remark on it.

    Each rank now has other samples. No sample is passed over unless some rank has had it.
    """
    stored: Any = {name: node.read() for name, node in first.children.items() if isinstance(node, Value)}
    epoch, samples, passed = stored["epoch"], stored.get("samples"), 0
    order = common_order(loader)
    if not stored["batches"]:
        line = f"it begins epoch {epoch}, without its generators"
    elif order and order[0] == stored.get("order"):
        dataset_size, samples_per_step, length = order[0][0], order[1], len(loader)
        passed = length if stored["batches"] == stored["length"] else min(samples // samples_per_step, length)
        again = max(0, min(samples, dataset_size) - passed * samples_per_step) if passed < length else 0
        line = f"it goes on in epoch {epoch}, without its generators, and {again} samples come again"
    else:
        line = f"it begins epoch {epoch} again, in which {stored['batches']} batches a rank had been done"
    return Branch("dict", {"epoch": Value(epoch), "passed": Value(passed)}, first.notes), line
