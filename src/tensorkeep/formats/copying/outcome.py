"""What has become of one checkpoint."""

from typing import Literal, NamedTuple


class Outcome(NamedTuple):
    path: str  # of the copy
    result: Literal["copied", "already there", "source damaged", "source deleted"]
    size: int = 0  # of the files that were written
    step: int | None = None
    damage: str | None = None
