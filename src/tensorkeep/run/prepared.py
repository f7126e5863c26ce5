"""Lets a loader that accelerate has prepared go into a state as it is.

From the first save, restore or resume that meets the loader, a `ResumableLoader` runs its epochs. The loader
is stored as that one would be, so either form restores the other's checkpoint.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from types import FrameType, GeneratorType
from typing import Any

from tensorkeep.contract.places import CannotStoreYet, Place, Plan, Walk
from tensorkeep.objects.stateful import STATE_DICT
from tensorkeep.run.loader import ResumableLoader
from tensorkeep.run.loading import fit
from tensorkeep.run.loading.noted import Noted
from tensorkeep.run.loading.parts import (
    LoaderParts,
    is_stateful,
    is_stream,
    jumps_exactly,
    state_loses_samples,
)
from tensorkeep.run.loading.sketches import sketch
from tensorkeep.tree import roles
from tensorkeep.tree.nodes import Node, role_of

# These give the same order whenever they are given the same epoch.
_CERTAIN_SAMPLERS = {
    *("SequentialSampler", "SeedableRandomSampler", "DistributedSampler"),
    *("BatchSampler", "BatchSamplerShard"),
}


def describe_prepared(loader: Any, key: str, walk: Walk) -> Place:
    """Returns the place of a prepared loader."""
    recipe = ResumableLoader._tensorkeep_recipe._replace(
        get=lambda loader: _runner_of(loader).state_dict() if walk.saving else {},
        put=lambda loader, state: _runner_of(loader).load_state_dict(state),
        check=fit.mismatch,
        regroup=lambda loader, own, first, *_: fit.regrouped(loader, first),
    )
    if _runner_of(loader).meet(saving=walk.saving):
        return STATE_DICT.describe(loader, key, walk)
    return _PreparedPlace(loader, recipe).unfold(key, walk)


class _PreparedPlace(Noted):
    __slots__ = ()

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        if role_of(stored) != roles.LOADER and is_stateful(self.target):
            self._given = STATE_DICT  # What is stored is the loader's own `state_dict()`.
        super().match(stored, key, plan)


def _runner_of(loader: Any) -> _Runner:
    """Returns what runs the loader's epochs, and makes it do so from now on."""
    cls = type(loader)
    if "_tensorkeep_runner" not in vars(cls):
        runner = _Runner(loader)
        # `__iter__` is looked up on the class, so the loader gets its own. accelerate hides `__class__`.
        members = {"__iter__": lambda _: runner.epoch_of_loop(), "_tensorkeep_runner": runner}
        cls = type(cls.__name__, (cls,), {"__module__": cls.__module__, **members})
        vars(object)["__class__"].__set__(loader, cls)
    return cls._tensorkeep_runner  # type: ignore[no-any-return]


class _Runner(ResumableLoader[Any]):
    """Behaves as the bare loader, in that each loop begins an epoch, except the first after a restore."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._iterate_bare = type(loader).__iter__
        self._has_run = False

    def _new_iterator(self) -> Iterator[Any]:
        return self._iterate_bare(self.loader)  # type: ignore[no-any-return]

    def epoch_of_loop(self) -> Iterator[Any]:
        """Returns the batches for a `for` loop over the loader."""
        loader: Any = self.loader
        if self._restored and self._batches:
            saved_in = self._part_epochs.get("loader", loader.iteration)
            if loader.iteration > saved_in:  # The loop has called `set_epoch`.
                self._end_epoch()
        elif self._iterator is not None:
            self._end_epoch()
        self._has_run = True
        return self._rest_of_epoch(sets_epoch=False)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._has_run = True
        # A stateful loader is known to go from its last batch straight on to the next epoch.
        self._was_left |= is_stateful(self.loader) and self._is_used_up()

    def meet(self, *, saving: bool) -> bool:
        """Looks at an epoch that began before the loader was first met, and raises if it cannot be saved.

        Returns whether a loop has left that epoch, so that only the loader's own state tells where.
        """
        loader: Any = self.loader
        # accelerate lists a loader from the start of an epoch until it is iterated to its end.
        if self._has_run or not any(each is loader for each in loader.gradient_state.dataloader_references):
            return False
        is_left = _variables_of_epoch(loader) is None
        if not saving:
            self._has_run = is_left  # The program has only looked at a batch, before its resume.
        elif not _has_certain_order(loader) or (is_left and not is_stateful(loader)):
            raise CannotStoreYet(
                "its epoch began before the first save or resume, so its position in the data is not known. "
                "Wrap it in tensorkeep.ResumableLoader, or call the manager's resume() before the loop."
            )
        return is_left and saving

    def state_dict(self) -> dict[str, Any]:
        if self._has_run:
            return super().state_dict()
        self._epoch = self.loader.iteration  # type: ignore[attr-defined]
        variables = _variables_of_epoch(self.loader)
        return self._state_of_unseen_epoch(variables) if variables else super().state_dict()

    def _state_of_unseen_epoch(self, variables: dict[str, Any]) -> dict[str, Any]:
        loader: Any = self.loader
        parts, jumps = LoaderParts(loader), jumps_exactly(loader) or is_stream(loader)
        seen = ResumableLoader[Any](loader)
        seen._epoch, seen._batches = self._epoch, variables["batch_index"] + 1
        seen._start, seen._part_epochs = parts.snapshot(), parts.epochs()
        seen._start["unseen"] = sketch(variables.get("current_batch", variables.get("batch")))
        # A seedable sampler counts on once its last samples are fetched, so the loader's count is used.
        seen._part_epochs = dict.fromkeys(seen._part_epochs, loader.iteration)
        seen._position = loader.state_dict() if jumps else None
        return seen.state_dict()


def _has_certain_order(loader: Any) -> bool:
    """Says whether the rest of an epoch can be found without the random state of its start."""
    if is_stream(loader):
        return is_stateful(loader) and not state_loses_samples(loader)
    parts = LoaderParts(loader).objects
    samplers = {type(each).__name__ for path, each in parts.items() if path.endswith("sampler")}
    return samplers <= _CERTAIN_SAMPLERS or jumps_exactly(loader)


def _variables_of_epoch(loader: Any) -> dict[str, Any] | None:
    """Returns the variables of the loader's `__iter__`, if a loop is in the middle of it."""
    # Before Python 3.11 the frame itself refers to the variables, and since then its generator does.
    holders = gc.get_referrers(loader)
    frames = (each.gi_frame if type(each) is GeneratorType else each for each in holders)
    found = (
        each.f_locals for each in frames if type(each) is FrameType and each.f_code.co_name == "__iter__"
    )
    return next((dict(each) for each in found if "batch_index" in each), None)
