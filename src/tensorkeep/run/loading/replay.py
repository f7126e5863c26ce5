"""Passes over the batches of an epoch that were already done, and checks that they are the same ones."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from tensorkeep.errors import MismatchError, warn
from tensorkeep.run.fingerprints import fingerprint
from tensorkeep.run.loading.draws import repeat_draws
from tensorkeep.run.loading.sketches import Sketch, has_same_samples, is_same_batch, sketch
from tensorkeep.run.random_state import RandomState

SKIP_IT = "name the loader in skip= to begin its epochs anew"
"""The remedy that ends the message of each refusal."""


class Replay:
    """One replay of an epoch.

    `begin` starts the epoch again from `start`, its snapshot. `first` is the sketch of its first batch, if
    the checkpoint has one. `has_fixed_order` says that a sampler decides the order from that snapshot alone.
    With `expects_noise`, the user has already been warned that augmentation will differ.
    """

    def __init__(
        self,
        begin: Callable[[], Iterator[Any]],
        start: dict[str, Any],
        first: Sketch | None,
        *,
        epoch: int,
        has_fixed_order: bool,
        expects_noise: bool,
    ) -> None:
        self._begin, self._start, self._first, self._epoch = begin, start, first, epoch
        self._has_fixed_order, self._expects_noise = has_fixed_order, expects_noise

    def past(self, batches: int, *, checks: bool) -> Iterator[Any]:
        """Returns an iterator of the epoch from which that many batches have been taken.

        Raises `MismatchError` if there are fewer, or, with `checks`, if they have other samples than before.
        """
        iterator, after_first = self._begin(), None
        for number in range(1, batches + 1):
            known = repeat_draws(self._start, number)
            try:
                batch = next(iterator)
            except StopIteration:
                raise MismatchError(
                    f"The run had done {batches} batches of epoch {self._epoch}, but the loader has only "
                    f"{number - 1}. Use the data that it was saved with, or {SKIP_IT}."
                ) from None
            except Exception:
                if number not in self._start.get("failed", ()):
                    raise
                continue
            if checks and number == 1:
                iterator = self._check_first(batch, iterator)
                # A checkpoint without a sketch has no record of the draws either, so only a warning is
                # possible.
                if self._first is None and not self._has_fixed_order:
                    after_first = fingerprint(RandomState().state_dict())
            if checks and known and not self._has_fixed_order and not has_same_samples(known, sketch(batch)):
                self._refuse(
                    "the loader takes its order from a global generator that the loop draws from too",
                    "Give it a generator of its own",
                )
            # The random state at this epoch's start is not known, only the last batch that it gave.
            unseen = self._start.get("unseen") if checks and number == batches else None
            if unseen and not is_same_batch(unseen, sketch(batch)):
                self._warn(
                    "its epoch began before the first save or resume, so augmentation will differ. Wrap it "
                    "in ResumableLoader"
                )
        if after_first and after_first != fingerprint(RandomState().state_dict()):
            self._warn("if it takes its order from a global generator, give it one of its own")
        return iterator

    def _check_first(self, batch: Any, iterator: Iterator[Any]) -> Iterator[Any]:
        """Raises if the first batch has other samples now, and warns if only its augmentation differs.

        Returns the iterator to go on with, which is a new one if the check had to begin the epoch again.
        """
        if self._first is None:
            # A fingerprint cannot tell other samples from other augmentation.
            if "first_batch" in self._start and self._start["first_batch"] != fingerprint(batch):
                self._warn(
                    "the epoch now begins with another batch; the data has changed, or has hidden state"
                )
            return iterator
        found = sketch(batch)
        if is_same_batch(self._first, found) or (self._has_fixed_order and self._expects_noise):
            return iterator
        is_noise = has_same_samples(self._first, found)
        # A second try tells the two apart: changed data gives this batch again, and random augmentation does
        # not.
        if not is_noise and self._has_fixed_order:
            iterator = self._begin()
            is_noise = not is_same_batch(found, sketch(next(iterator)))
        if not is_noise:
            self._refuse(
                "it now begins with another batch",
                "Use the data that it was saved with, in an order that a seed decides",
            )
        self._warn("the same samples now make another batch, so augmentation will differ")
        return iterator

    def _refuse(self, reason: str, remedy: str) -> NoReturn:
        raise MismatchError(
            f"Epoch {self._epoch} cannot go on without repeating some samples and missing others: {reason}. "
            f"{remedy}, or {SKIP_IT}."
        )

    def _warn(self, doubt: str) -> None:
        if not self._expects_noise:
            warn(f"The loader may not resume exactly: {doubt}.")
