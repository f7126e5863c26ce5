"""The processes of a `torch.distributed` job. They meet at the store of their group, not in the group."""

from __future__ import annotations

import weakref
from typing import Any

import torch.distributed as dist

from tensorkeep.errors import UnsupportedError
from tensorkeep.team import Team

_TEAMS: weakref.WeakKeyDictionary[Any, Team] = weakref.WeakKeyDictionary()


class _StoreBoard:
    def __init__(self, store: Any) -> None:
        self._store = store

    def put(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def has(self, key: str) -> bool:
        return bool(self._store.check([key]))

    def get(self, key: str) -> bytes | None:
        return bytes(self._store.get(key)) if self.has(key) else None

    def add(self, key: str, amount: int) -> int:
        return int(self._store.add(key, amount))

    def remove(self, key: str) -> None:
        self._store.delete_key(key)


def team_of(group: Any) -> Team | None:
    if not dist.is_available() or not dist.is_initialized():
        return None
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise UnsupportedError(
            "This rank is not in the group given as distributed=. Call on its members only."
        )
    group = dist.group.WORLD if group is True else group
    if not isinstance(group, dist.ProcessGroup):
        return None
    if group not in _TEAMS:
        from torch._C._distributed_c10d import PrefixStore  # which only a build for many processes has

        store = dist.distributed_c10d._get_process_group_store(group)
        _TEAMS[group] = Team(_StoreBoard(PrefixStore("tensorkeep", store)), group.rank(), group.size())
    return _TEAMS[group]
