"""Completes a new step's facts from the steps before it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress

from tensorkeep.errors import CheckpointError, first_few
from tensorkeep.native.manifest import manifest_of
from tensorkeep.native.names import index_name
from tensorkeep.native.writer import Written
from tensorkeep.steps.divergence import last_finite_steps
from tensorkeep.steps.metrics import Metrics
from tensorkeep.steps.retention import Facts, LastGood, Rules, bad_losses, diverged_losses
from tensorkeep.storage import Folder


def with_lineage(
    facts: Facts, step: int, written: Written, earlier: Mapping[int, Folder], metrics: Metrics
) -> Facts:
    """Returns the complete facts of a step that is about to be committed.

    `earlier` ends with the step that it follows, or with itself if it is being saved again. `facts.own_since`
    is set if those steps are another job's. Raises `CheckpointError` if the save would replace the last good
    checkpoint with one that has diverged.
    """
    last = max(earlier, default=None)
    parent = None if last is None else metrics.recorded(earlier[last])
    known, is_own = metrics.facts_for(Rules(), earlier), facts.own_since is None
    # A step that is saved again keeps the metrics that are not given anew.
    if step in known and (is_own or _has_same_bytes(earlier[step], written)):
        facts = facts._replace(metrics={**known[step].metrics, **facts.metrics})
    if last == step and not is_own:
        earlier = {each: folder for each, folder in earlier.items() if each < step}
    tensors = last_finite_steps(written.not_finite, earlier, metrics.recorded)
    # The diverged tensors may have been renamed since, which must not release the last good step.
    if parent and parent.last_good.tensors and not tensors:
        new = set(written.not_finite).difference(parent.not_finite or ())
        tensors = dict.fromkeys(new, min(parent.last_good.tensors.values()))
    diverged = sorted(key for key, good in tensors.items() if good == step)
    if step in known and is_own and not bad_losses(known[step].metrics):
        turned = [name for name in bad_losses(facts.metrics) if name in known[step].metrics]
        if turned and not _has_same_bytes(earlier[step], written):
            diverged += turned
    if diverged:
        raise CheckpointError(
            f"Cannot save step {step} again: {first_few(diverged)} turned NaN or infinite, so this would "
            f"replace the last good checkpoint, {earlier[step]}. Save it as a later step."
        )
    steps = list(earlier) if step in earlier else [*earlier, step]
    if parent and parent.not_finite is not None:  # The first release recorded no divergence.
        still_there = [at for at in known if at in earlier]
        known = {at: _without_recovered(known[at], earlier[at], parent, metrics) for at in still_there}
    losses = diverged_losses(steps, {**known, step: facts}, parent.last_good if parent else LastGood())
    return facts._replace(
        previous=(parent and parent.previous) if last == step else last,
        own_since=(parent and parent.own_since) if is_own else facts.own_since,
        not_finite=frozenset(written.not_finite),
        last_good=LastGood(tensors, losses),
    )


def _without_recovered(facts: Facts, folder: Folder, parent: Facts, metrics: Metrics) -> Facts:
    """Drops the bad losses that a step was saved with, if the parent's record shows that they have recovered.

    The step that showed the recovery may have been deleted, and a new divergence must not pass for the old.
    """
    if not (bad := bad_losses(facts.metrics)) or not (as_saved := metrics.recorded(folder)):
        return facts
    recovered = set(bad).intersection(bad_losses(as_saved.metrics)).difference(parent.last_good.losses)
    return facts._replace(
        metrics={name: each for name, each in facts.metrics.items() if name not in recovered}
    )


def _has_same_bytes(checkpoint: Folder, written: Written) -> bool:
    """Says whether an earlier checkpoint has the chunks that were just written, in whichever files."""
    manifest = manifest_of(checkpoint)
    if manifest is None or len(manifest["writers"]) != len(written.writers):
        return False
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):  # Its index is damaged.
        return manifest["writers"] == written.writers or all(
            _chunks(checkpoint, manifest["id"], writer) == _chunks(written.folder, written.save_id, writer)
            for writer in range(len(written.writers))
        )
    return False


def _chunks(folder: Folder, save_id: str, writer: int) -> list[str]:
    files = json.loads(folder.read(index_name(save_id, writer)))["files"]
    return sorted(each for file in files for each in re.findall(".{32}", file["checksums"]))
