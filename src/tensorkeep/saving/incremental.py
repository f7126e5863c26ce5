"""Lets a run's step share the data files of earlier steps whose tensors have not changed.

Only the bytes decide that: a file is shared if the checksums of the live tensors, and the header that they
would get, are those in its index. A tensor that has changed between the last two saves is not even hashed.
Its checksums come from writing it, and show when it has stopped changing.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import NamedTuple

from tensorkeep.distributed import Call
from tensorkeep.native import names, packing
from tensorkeep.native.checks import checksum
from tensorkeep.native.data_writer import FilePlan, header_of
from tensorkeep.native.finite import is_finite
from tensorkeep.native.packing import Piece
from tensorkeep.native.sharing import LEAST_SHARED_BYTES, Linker, SharedFile, identities
from tensorkeep.saving.checksums import changed_among, part_for
from tensorkeep.saving.earlier_files import EarlierFile, checksums_by_name, joined, read_files
from tensorkeep.steps.neighbours import Neighbours
from tensorkeep.storage import Folder
from tensorkeep.tree.entry import Entry, Tensor
from tensorkeep.util.threads import run_tasks

_MOST_FILES = 16  # for the tensors that may be shared, on all ranks together
# A smaller file is merged into a new one, or a state that grows would end up with thousands.
_LEAST_SHARE_OF_STATE = 1 / 256
_ALWAYS_SHARED_BYTES = 8 << 20
# Comparing so many tiny tensors, as in a replay buffer, would hold the loop longer than copying them.
_TINY_BYTES, _MOST_TINY = 1 << 10, 4096
_MOST_REFUSALS = 3  # After so many saves without one link, the storage is taken to have none.


class History:
    """What one rank knows of the run's latest steps, from having written them or from their indexes."""

    def __init__(self, run_folder: Folder) -> None:
        self.linker = Linker()
        self.refusals = 0
        self.latest: dict[str, bytes] = {}
        """The checksums of the latest step's tensors, by their names."""
        self.steady: dict[str, bytes] = {}
        """The same, less those that differ from the step before."""
        self._run_folder = run_folder
        self._steps: dict[str, list[EarlierFile] | None] = {}
        self._head: str | None = None

    def files_of(self, step: str, rank: int) -> list[EarlierFile] | None:
        """Returns this rank's files in the step of that name, or `None` if they are not known."""
        if self._steps.get(step) is None:
            self._steps[step] = read_files(self._run_folder.child(step), rank)
        return self._steps[step]

    def follow(self, neighbours: Neighbours, rank: int) -> None:
        """Forgets all other steps, and reads the latest unless this process has saved it."""
        wanted = {*neighbours.sources, neighbours.fallback}
        self._steps = {step: files for step, files in self._steps.items() if step in wanted}
        if (head := next(iter(neighbours.sources), None)) != self._head:
            self.latest = self.steady = checksums_by_name((head and self.files_of(head, rank)) or ())
            self._head = head

    def add(self, step: str, files: list[EarlierFile]) -> None:
        """Notes a step that has been committed."""
        before, latest = self.latest, checksums_by_name(files)
        self.steady = {name: each for name, each in latest.items() if before.get(name, each) == each}
        self.latest, self._head, self._steps[step] = latest, step, files


class _Match(NamedTuple):
    """An earlier file, and the live pieces that it holds."""

    earlier: EarlierFile
    pieces: list[Piece]


class Increment:
    """One rank's choice, for one save, of the files to share and of how to pack the rest.

    `keys` names the live tensors. `trained` returns those that an optimizer updates, which is only a hint.
    """

    def __init__(
        self,
        history: History,
        neighbours: Neighbours,
        keys: Mapping[Entry, str],
        trained: Callable[[], Iterable[Tensor]],
        call: Call,
    ) -> None:
        history.linker.warn_of_damage()
        history.follow(neighbours, call.rank)
        self._history, self._rank, self._started_at = history, call.rank, time.monotonic()
        self._most_files = max(2, _MOST_FILES // call.size)
        self._trained = set() if history.latest else {keys[each] for each in trained() if each in keys}
        self._least_bytes = LEAST_SHARED_BYTES
        unchanged = self._unchanged_among(keys)
        self._unchanged = {keys[tensor] for tensor in unchanged}
        self._matches = self._match(neighbours, unchanged, keys) if unchanged else []
        self._shared: list[EarlierFile] = []  # For each match, this has its link or else its source.
        self._links: list[SharedFile | None] = []

    @property
    def has_links(self) -> bool:
        """Whether there is anything for `link` to do."""
        return bool(self._matches)

    def _unchanged_among(self, keys: Mapping[Entry, str]) -> dict[Tensor, bytes]:
        """Returns the checksums of the tensors that are as in the latest step."""
        steady = self._history.steady
        if not steady or self._history.refusals >= _MOST_REFUSALS:
            return {}
        tensors = [entry for entry in keys if isinstance(entry, Tensor)]
        share = int(sum(tensor.spec.nbytes for tensor in tensors) * _LEAST_SHARE_OF_STATE)
        large = [tensor for tensor in tensors if tensor.spec.nbytes >= _TINY_BYTES]
        tensors = large if len(tensors) - len(large) > _MOST_TINY else tensors
        expected = {tensor: steady[keys[tensor]] for tensor in tensors if keys[tensor] in steady}
        self._least_bytes = max(LEAST_SHARED_BYTES, min(share, _ALWAYS_SHARED_BYTES))
        if sum(tensor.nbytes for tensor in expected) < self._least_bytes or _has_twice(keys):
            return {}
        changed = changed_among(expected)
        return {tensor: each for tensor, each in expected.items() if tensor not in changed}

    def _match(
        self, neighbours: Neighbours, unchanged: dict[Tensor, bytes], keys: Mapping[Entry, str]
    ) -> list[_Match]:
        """Returns the earlier files that hold only unchanged tensors, and that the fallback does not have."""
        history, matches = self._history, list[_Match]()
        fallback = history.files_of(neighbours.fallback, self._rank) if neighbours.fallback else []
        if fallback is None:
            return []
        free = {keys[tensor]: tensor for tensor in unchanged}
        try:
            taken = identities(each.file for each in fallback)
            for step in (each for each in neighbours.sources if each != neighbours.fallback):
                if sum(tensor.nbytes for tensor in free.values()) < self._least_bytes:
                    break
                for group in joined(history.files_of(step, self._rank) or ()):
                    files = [each.file for each in group]
                    if sum(file.size for file in files) < self._least_bytes:
                        continue
                    found = _same_bytes(group, free, unchanged, keys)
                    if found and not (taken and taken & identities(files)):
                        matches += found
                        for name in {name for each in group for name in each.names}:
                            del free[name]
        except OSError:  # Writing the bytes is always right.
            return []
        return matches

    def link(self, folder: Folder, save_id: str) -> set[Tensor]:
        """Puts the matching files into the new step's folder. Returns the tensors that need no writing."""
        matches, linker = self._matches, self._history.linker
        self._links = [None] * len(matches)

        def link(number: int) -> None:
            earlier, pieces = matches[number]
            self._links[number] = linker.link(
                earlier.file, folder, names.data_name(save_id, self._rank, number)
            )
            if self._links[number] and earlier.not_finite is None:
                named = zip(earlier.names, pieces, strict=True)
                earlier.not_finite = {name for name, piece in named if not is_finite(piece[0])}

        may_read = not all(each.earlier.file.whole_as for each in matches)
        run_tasks([partial(link, n) for n in range(len(matches))], on_threads=folder.is_remote or may_read)
        if matches:
            self._history.refusals = 0 if any(self._links) else self._history.refusals + 1
        tensors: dict[bool, set[Tensor]] = {True: set(), False: set()}
        for (_, pieces), made in zip(matches, self._links, strict=True):
            tensors[bool(made)].update(tensor for tensor, _, _ in pieces)
        self._shared, self._matches = [each.earlier for each in matches], []  # No live tensor is kept.
        return tensors[True] - tensors[False]

    def file_plans(self, keys: Mapping[Entry, str], is_remote: bool) -> list[FilePlan]:
        """Returns all of this rank's data files. `keys` names the tensors, or their staged copies."""
        tensors = [entry for entry in keys if isinstance(entry, Tensor)]
        plans = []
        if self._shared:
            by_name = {keys[tensor]: tensor for tensor in tensors}
            for earlier, link in zip(self._shared, self._links, strict=True):
                not_finite = {by_name[name] for name in earlier.not_finite or ()}
                plans.append(FilePlan(_pieces(earlier, by_name), link.record if link else None, not_finite))
            placed = {name for each in self._shared for name in each.names}
            tensors = [tensor for tensor in tensors if keys[tensor] not in placed]
        return plans + list(map(FilePlan, self._pack(tensors, keys, is_remote)))

    def _pack(self, tensors: list[Tensor], keys: Mapping[Entry, str], is_remote: bool) -> list[list[Piece]]:
        """Keeps the tensors that later steps may share apart from those that change."""
        known, files = self._history.latest, []
        unchanged = [tensor for tensor in tensors if keys[tensor] in self._unchanged]
        new = [each for each in tensors if keys[each] not in known and keys[each] not in self._trained]
        apart: set[Tensor] = set()
        for some, pack in ((unchanged, packing.pack_unchanged), (new, packing.pack_new)):
            if sum(tensor.nbytes for tensor in some) >= self._least_bytes:
                files += pack(some, self._most_files, is_remote)
                apart.update(some)
        return files + packing.pack_for_speed(tensor for tensor in tensors if tensor not in apart)

    def committed(
        self, folder: Folder, save_id: str, plans: list[FilePlan], keys: Mapping[Entry, str]
    ) -> None:
        """Adds the step to the history, and starts to read some of its shared files back."""
        files = []
        for number, plan in enumerate(plans):
            link = self._links[number] if number < len(self._links) else None
            file = link or SharedFile.written(folder, names.data_name(save_id, self._rank, number), plan)
            tensors, starts, _ = zip(*plan.pieces, strict=True)
            not_finite = {keys[tensor] for tensor in plan.not_finite}
            files.append(EarlierFile(file, [keys[tensor] for tensor in tensors], starts, not_finite))
        self._history.add(folder.name, files)
        self._history.linker.read_back(list(filter(None, self._links)), self._started_at)


def _has_twice(keys: Mapping[Entry, str]) -> bool:
    """Says whether a name is ambiguous, as when a key looks like that of another tensor's tile."""
    return len(set(keys.values())) < len(keys)


def _pieces(earlier: EarlierFile, tensors: Mapping[str, Tensor]) -> list[Piece]:
    columns = zip(earlier.names, earlier.starts, earlier.file.sizes, strict=True)
    return [(tensors[name], start, start + size) for name, start, size in columns]


def _same_bytes(
    group: Collection[EarlierFile],
    free: Mapping[str, Tensor],
    checksums: Mapping[Tensor, bytes],
    keys: Mapping[Entry, str],
) -> list[_Match]:
    """Returns the files with their pieces if writing those would give the very same files, or else none."""
    if not all(each.names and all(map(free.__contains__, each.names)) for each in group):
        return []
    matches = [_Match(each, _pieces(each, free)) for each in group]
    covered: Counter[Tensor] = Counter()
    for earlier, pieces in matches:
        if b"".join([part_for(checksums, *piece) for piece in pieces]) != earlier.file.checksums:
            return []
        if checksum(header_of(pieces, keys)) != earlier.file.header_checksum:
            return []
        for tensor, start, stop in pieces:
            covered[tensor] += stop - start
    return matches if all(size == tensor.nbytes for tensor, size in covered.items()) else []
