"""Checksums, and the errors for files that fail them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from xxhash import xxh3_128_digest as checksum

from tensorkeep.errors import CorruptError, UnsupportedError
from tensorkeep.storage import Folder

__all__ = ["CHECKSUM_BYTES", "checksum", "damaged", "last_damage", "parsing", "require"]

CHECKSUM_BYTES = 16

last_damage = 0.0
"""When this process last found a checkpoint damaged, by the monotonic clock. Its files may be shared."""


def damaged(folder: Folder, *findings: str) -> CorruptError:
    """Returns the error for a damaged checkpoint. Each finding is a clause."""
    global last_damage
    last_damage = time.monotonic()
    listed = f" {findings[0]}. " if len(findings) == 1 else "".join(f"\n  {line}" for line in findings) + "\n"
    return CorruptError(f"The checkpoint {folder} is damaged:{listed}Copy it again, or use an earlier one.")


def require(condition: object, otherwise: str) -> None:
    """Raises `ValueError` unless the condition holds. `parsing` reports that as a malformed file."""
    if not condition:
        raise ValueError(otherwise)


@contextmanager
def parsing(folder: Folder, name: str) -> Iterator[None]:
    """Reports a file whose checksum is right, but whose contents make no sense."""
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(
            f"Cannot read {folder}: {error}. A newer release may read it: upgrade tensorkeep."
        ) from error
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise damaged(folder, f"{name} is malformed ({error})") from error
