"""Checks the `step` that a user asks for, in the same words for the runs of every format."""

from collections.abc import Collection

from tensorkeep.errors import NotFoundError, first_few


def require_step(run: object, step: float, steps: Collection[float]) -> None:
    """Raises `NotFoundError` unless `step` is among the `steps` of the run at the path `run`."""
    if step not in steps:
        raise NotFoundError(f"The run {run} has no checkpoint of step {step!r}. {describe_steps(steps)}.")


def require_no_step(checkpoint: object, step: float | str | None) -> None:
    """Raises `NotFoundError` if a step is asked of a path that is a single checkpoint."""
    if step is not None:
        raise NotFoundError(f"{checkpoint} is one checkpoint, not a run, so it has no step {step!r}.")


def describe_steps(steps: Collection[float]) -> str:
    """Returns a sentence, without its full stop, that says which steps a run has."""
    return f"It has the steps {first_few(sorted(steps), 50)}" if steps else "It has no steps"
