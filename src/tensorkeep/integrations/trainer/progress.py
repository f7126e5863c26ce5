"""Follows a Trainer's loop through its epochs and batches, and puts it back there after a resume.

The stock Trainer computes its place from the step alone. That is wrong for a stream, which has no length, and
after the number of ranks or the batch size has changed.
"""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from tensorkeep.errors import warn
from tensorkeep.run.loader import ResumableLoader
from tensorkeep.run.random_state import RandomState


@dataclass(frozen=True)
class Sizes:
    """How the loop cuts its data into steps."""

    ranks: int
    samples: int  # in one batch of all ranks together
    accumulation: int  # batches in a step
    length: int | None  # batches in an epoch; a stream has none

    def steps_for(self, batches: int) -> int:
        return math.ceil(batches / self.accumulation)


@dataclass
class Position:
    """Where the loop is. A checkpoint's metadata has one."""

    epoch: int = 0
    batches: int = 0  # those of this epoch's finished steps
    is_used_up: bool = False  # whether this epoch has no further step
    is_closed: bool = False  # whether `on_epoch_end` has come, as it does when training stops in mid-epoch
    extra_steps: int = 0  # how far the step is ahead of the epochs, since the sizes have changed


class Progress:
    """The place of one run of the loop, with its loader."""

    def __init__(self, loader: Any, sizes: Sizes) -> None:
        self.data: ResumableLoader[Any] = ResumableLoader(loader, replay=True)
        self.sizes, self.position = sizes, Position()
        self.restores_data = False
        """Whether the stored state of the loader is to be used."""
        self._fetched: int | None = None  # the batches of the step that is under way
        self._random: dict[str, Any] | None = None

    @property
    def is_in_a_step(self) -> bool:
        return bool(self._fetched)

    # What the loop does.

    def fetched(self, wanted: int, count: int) -> None:
        self._fetched = count
        self.position.is_used_up |= count < wanted

    def end_step(self) -> None:
        position = self.position
        position.batches += self._fetched or 0
        position.is_closed, self._fetched = False, None
        if position.batches == self.sizes.length:
            position.is_used_up = True
            self.data.set_epoch(position.epoch + 1)  # Otherwise a resume would replay all of this epoch.

    def end_epoch(self, *, stops_training: bool) -> None:
        position = self.position
        if stops_training and not position.is_used_up:
            position.is_closed = True
        else:
            self.position = Position(position.epoch + 1, extra_steps=position.extra_steps)
            self._fetched = None
            self.data.set_epoch(self.position.epoch)

    # Saving and resuming.

    def notes(self, *, stops_epoch: bool) -> dict[str, Any]:
        """Returns what a checkpoint's metadata says of the loop."""
        is_used_up = self.position.is_used_up and not self.is_in_a_step
        position = replace(
            self.position, is_used_up=is_used_up or (stops_epoch and self.position.batches > 0)
        )
        return {"position": asdict(position), "sizes": asdict(self.sizes), "in_a_step": self.is_in_a_step}

    def go_to_noted(self, notes: dict[str, Any], step: int) -> None:
        """Takes the position from a checkpoint's metadata."""
        position, sizes = Position(**notes["position"]), Sizes(**notes["sizes"])
        if sizes == self.sizes and not notes["in_a_step"]:
            self.position, self.restores_data = position, True
        elif sizes == self.sizes:
            warn("The checkpoint was saved within a step, so the random numbers will not be the same.")
            self._go_to(position.epoch, position.batches, step)
        elif position.is_used_up or not position.batches:
            self._go_to(position.epoch + position.is_used_up, 0, step)
        elif replace(sizes, length=self.sizes.length) == self.sizes:
            self.position, self.restores_data = position, True  # The loader refuses other data in mid-epoch.
        else:
            done = position.batches * sizes.samples
            self._go_to(position.epoch, done // self.sizes.samples, step)
            again = done - self.position.batches * self.sizes.samples if self.position.batches else 0
            before, now = (
                f"{each.samples * each.accumulation} on {each.ranks}" for each in (sizes, self.sizes)
            )
            warn(
                f"The samples of a step were {before} ranks, and are now {now}. Epoch {position.epoch} goes "
                f"on after its first {done} samples{f', of which {again} come again' if again else ''}."
            )

    def go_to_stock(self, state: dict[str, Any]) -> None:
        """Takes the position from the stock Trainer's state, whose `epoch` has the share that is done."""
        epochs = state.get("epoch") or 0
        length = self.sizes.length or state["max_steps"] * self.sizes.accumulation
        batches = round(epochs % 1 * length)
        if self.sizes.length is None and batches % self.sizes.accumulation:  # The stream has run out.
            epochs, batches = epochs + 1, 0
        self._go_to(int(epochs), batches, state["global_step"])

    def begin_epoch_of(self, state: dict[str, Any]) -> None:
        """Goes to the start of the epoch that the step is in, as `ignore_data_skip` asks."""
        length = self.sizes.length
        epoch = (
            state["global_step"] // self.sizes.steps_for(length) if length else int(state.get("epoch") or 0)
        )
        self.position = Position(epoch)
        self.data.set_epoch(epoch)

    def _go_to(self, epoch: int, batches: int, step: int) -> None:
        """Goes to the last step's boundary within so many batches, without a stored state of the loader."""
        length, accumulation = self.sizes.length, self.sizes.accumulation
        if length and batches >= length:
            epoch, batches = epoch + 1, 0
        batches -= batches % accumulation
        extra = step - epoch * self.sizes.steps_for(length) - batches // accumulation if length else 0
        self.position = Position(epoch, batches, extra_steps=extra)
        self.data.load_state_dict({"epoch": epoch, "passed": batches})

    def limits(self, epochs: int, steps: int, *, counts_steps: bool) -> tuple[int, int]:
        """Corrects the Trainer's numbers of epochs and steps, so that the one that the user has set holds."""
        if self.sizes.length is None or not (extra := self.position.extra_steps):
            return epochs, steps
        if counts_steps:
            return math.ceil((steps - extra) / self.sizes.steps_for(self.sizes.length)), steps
        return epochs, steps + extra

    def keep_random_state(self) -> None:
        """Notes the restored generators, since callbacks may draw from them before the loop goes on."""
        self._random = RandomState().state_dict()

    def put_random_state_back(self) -> None:
        if self._random is not None:
            RandomState().load_state_dict(self._random)
            self._random = None
