"""The processes of a `jax.distributed` job. They meet at its coordinator, and need no device for that."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from jax._src import distributed

from tensorkeep.team import Team


class _CoordinatorBoard:
    def __init__(self, client: Any) -> None:
        self._client = client

    def put(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(f"tensorkeep/{key}", value, allow_overwrite=True)

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str) -> bytes | None:
        try:
            return bytes(self._client.key_value_try_get_bytes(f"tensorkeep/{key}"))
        except RuntimeError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise

    def add(self, key: str, amount: int) -> int:
        return int(self._client.key_value_increment(f"tensorkeep/{key}", amount))

    def remove(self, key: str) -> None:
        self._client.key_value_delete(f"tensorkeep/{key}")


def current_team() -> Team | None:
    client = distributed.global_state.client
    return None if client is None else _team_of(client)


@lru_cache(maxsize=1)
def _team_of(client: Any) -> Team:
    state = distributed.global_state
    return Team(_CoordinatorBoard(client), state.process_id, state.num_processes)
