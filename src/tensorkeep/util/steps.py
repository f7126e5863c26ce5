"""Checks the `step` that a user asks for, in the same words for the runs of every format."""

from collections.abc import Collection

from tensorkeep.errors import NotFoundError, first_few


def require_step(run: object, step: float, steps: Collection[float]) -> None:
    """Raises `NotFoundError` unless `step` is among the `steps` of the run at the path `run`."""
    if step not in steps:
        raise NotFoundError(
            f"The run {run} has no checkpoint of step {step!r}. {describe_steps(steps, step)}."
        )


def require_no_step(checkpoint: object, step: float | str | None) -> None:
    """Raises `NotFoundError` if a step is asked of a path that is a single checkpoint."""
    if step is not None:
        raise NotFoundError(
            f"{checkpoint} is one checkpoint, not a run, so it has no step {step!r}. Leave the step out, or "
            "give the run's folder."
        )


def describe_steps(steps: Collection[float], wanted: float | None = None) -> str:
    """Says which steps a run has, and which are near `wanted`. The last full stop is left out."""
    listed = f"It has the steps {first_few(sorted(steps), 50)}" if steps else "It has no steps"
    if not isinstance(wanted, int | float) or len(steps) <= 2:
        return listed
    nearest = sorted(sorted(steps, key=lambda step: abs(step - wanted))[:2])
    return f"The nearest are {nearest[0]} and {nearest[1]}. {listed}"
