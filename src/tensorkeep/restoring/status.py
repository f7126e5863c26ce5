"""The status that a restore returns, and the wording of missing and unused keys."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Collection, Sequence
from heapq import nlargest
from typing import Any, NamedTuple, Protocol

from tensorkeep.errors import MismatchError, first_few
from tensorkeep.source.routes import slashed


class KeyReport(NamedTuple):
    """The keys of one restore, by what has become of them."""

    restored: list[str]
    missing: list[str]
    unused: list[str]
    mismatched: list[str]
    remarks: list[str]
    trivial: Collection[str]  # Bookkeeping values, which do not count as a real match.
    stored: Collection[str] = ()  # All stored keys, for hints.

    def differences(self) -> list[str]:
        """Returns the lines that say what is missing, unused or mismatched."""
        odd = (
            [f"Of another form, {_count(self.mismatched)}: {first_few(self.mismatched)}."]
            if self.mismatched
            else []
        )
        return [*differences(self.missing, self.unused, self.stored), *odd, *self.remarks]


class Ongoing(Protocol):
    """A deferred restore, as its status sees it."""

    def key_report(self, *, look: bool) -> KeyReport: ...
    def catch_up(self) -> object: ...
    def discard(self) -> None: ...


class Status:
    """What a restore has done, as lists of keys. `str(status)` is a report.

    `restore`, `warm_start` and `Checkpoint.restore` return one. The status of a non-strict `restore` is
    live: it describes the `state` as it is now, and keeps it alive. The methods return the status itself.

    Example:
        >>> tk.save("ckpt", {"a": np.ones(2), "b": np.ones(2)})
        >>> status = tk.restore("ckpt", {"a": np.zeros(2), "c": np.zeros(2)}, strict=False)
        >>> status.restored, status.missing, status.unused
        (['a'], ['c'], ['b'])
    """

    def __init__(self, restore: KeyReport | Ongoing, state: Any = None) -> None:
        self._restore = restore
        self._state = state

    def _key_report(self, *, look: bool = True) -> KeyReport:
        return self._restore if isinstance(self._restore, KeyReport) else self._restore.key_report(look=look)

    @property
    def restored(self) -> list[str]:
        """The keys that have been given their stored values."""
        return self._key_report(look=False).restored

    @property
    def missing(self) -> list[str]:
        """The keys of the state that have not been restored."""
        return self._key_report().missing

    @property
    def unused(self) -> list[str]:
        """The stored keys that nothing in the state has taken."""
        return self._key_report(look=False).unused

    @property
    def mismatched(self) -> list[str]:
        """The keys that are stored with another shape or type, and were skipped or copied in part."""
        return self._key_report().mismatched

    def assert_consumed(self) -> Status:
        """Raises `MismatchError` if any key is missing, unused or mismatched.

        Example:
            >>> tk.save("checkpoint", {"a": np.ones(2), "b": np.ones(2)})
            >>> status = tk.restore("checkpoint", {"a": np.zeros(2), "b": np.zeros(2)}, strict=False)
            >>> status.assert_consumed().restored
            ['a', 'b']
        """
        key_report = self._key_report()
        return self._require(
            not (key_report.missing or key_report.unused or key_report.mismatched),
            "The checkpoint and the state differ.",
            key_report,
        )

    def assert_existing_objects_matched(self) -> Status:
        """Raises `MismatchError` if any key is missing or mismatched.

        Example:
            >>> tk.save("checkpoint", {"a": np.ones(2), "b": np.ones(2)})
            >>> status = tk.restore("checkpoint", {"a": np.zeros(2)}, strict=False)
            >>> status.assert_existing_objects_matched().restored
            ['a']
        """
        key_report = self._key_report()
        return self._require(
            not (key_report.missing or key_report.mismatched),
            "Part of the state was not restored.",
            key_report,
        )

    def assert_nontrivial_match(self) -> Status:
        """Raises `MismatchError` if nothing but a save counter was restored.

        Example:
            >>> tk.save("checkpoint", {"a": np.ones(2), "b": np.ones(2)})
            >>> status = tk.restore("checkpoint", {"a": np.zeros(2), "new": np.zeros(2)}, strict=False)
            >>> status.assert_nontrivial_match().restored
            ['a']
        """
        key_report = self._key_report()
        has_matched = any(key not in key_report.trivial for key in key_report.restored)
        return self._require(has_matched, "Nothing was restored.", key_report)

    def run_restore_ops(self) -> Status:
        """Fills what has been added to holders that cannot announce it, such as a dict or a torch module.

        Raises:
            MismatchError: Something new does not fit its stored value.

        Example:
            >>> tk.save("ckpt", {"a": np.ones(2), "b": np.ones(2)})
            >>> status = tk.restore("ckpt", state := {"a": np.zeros(2)}, strict=False)
            >>> state["b"] = np.zeros(2)
            >>> status.run_restore_ops().unused, state["b"].tolist()
            ([], [1.0, 1.0])
        """
        if not isinstance(self._restore, KeyReport):
            self._restore.catch_up()
        return self

    def discard_pending(self) -> Status:
        """Gives up the values that nothing has taken, and closes the checkpoint. They stay in `unused`.

        Example:
            >>> tk.save("checkpoint", {"a": np.ones(2), "b": np.ones(2)})
            >>> tk.restore("checkpoint", {"a": np.zeros(2)}, strict=False).discard_pending().unused
            ['b']
        """
        if not isinstance(self._restore, KeyReport):
            self._restore.discard()
        return self

    def _require(self, condition: bool, otherwise: str, key_report: KeyReport) -> Status:
        if not condition:
            raise MismatchError("\n".join([otherwise, *key_report.differences()]))
        return self

    def __str__(self) -> str:
        key_report = self._key_report()
        return "\n".join([f"Restored {_count(key_report.restored)}.", *key_report.differences()])

    def __repr__(self) -> str:
        restored, missing, unused = map(len, self._key_report()[:3])
        return f"<Status: {restored} restored, {missing} missing, {unused} unused>"


def differences(missing: Sequence[str], unused: Sequence[str], stored: Collection[str]) -> list[str]:
    """Returns the lines that list missing and unused keys, with a hint at the likely cause."""
    lines = []
    if missing:
        lines.append(f"Missing from the checkpoint, {_count(missing)}: {first_few(missing)}.")
    if unused:
        lines.append(f"Unused by the state, {_count(unused)}: {first_few(unused)}.")
    if missing and (hint := _extra_prefix(missing[0], unused) or nearest(missing[0], unused or stored)):
        lines.append(hint)
    if missing and unused and (hint := _rename(missing, unused, stored)):
        lines.append(hint)
    return lines


def _count(keys: Sequence[str]) -> str:
    return "1 key" if len(keys) == 1 else f"{len(keys)} keys"


def _extra_prefix(live: str, unused: Sequence[str]) -> str | None:
    """Returns a hint if a stored key and a live one differ only by a prefix, such as `module.`."""
    for stored in unused:
        for longer, shorter, side in ((stored, live, "checkpoint"), (live, stored, "state")):
            steps = re.findall(r"[^./]*[./]|[^./]+", longer)
            have, want = re.split(r"[./]", longer), re.split(r"[./]", shorter)
            extra = len(have) - len(want)
            for at in range(len(want) if extra > 0 else 0):
                if have[:at] + have[at + extra :] == want:
                    prefix = "".join(steps[at : at + extra])
                    return f"The {side}'s keys have an extra {prefix!r}: {stored!r} would be {live!r}."
    return None


def _rename(missing: Sequence[str], unused: Sequence[str], stored: Collection[str]) -> str | None:
    """Returns the view to restore from, if another prefix would make the unused keys the missing ones."""
    old, new = _common_prefix(unused), _common_prefix(missing)
    moved = {slashed(new + key.removeprefix(old)) for key in stored if key.startswith(old)}
    if len(moved) != len(unused) or moved != set(map(slashed, missing)):
        return None
    pattern, replacement = "^" + re.escape(old), new.replace("\\", "\\\\")
    return f"If they are the same values, restore from tk.open(path).rename({pattern!r}, {replacement!r})."


def _common_prefix(keys: Sequence[str]) -> str:
    text = os.path.commonprefix(keys)  # noqa: RUF071
    return text[: max(map(text.rfind, "./")) + 1]


def nearest(live: str, stored: Collection[str]) -> str | None:
    """Returns a hint that names the stored key most like `live`, or `None`."""
    import difflib

    def overlap(key: str) -> int:
        return sum(map(operator.eq, key, live)) + sum(map(operator.eq, key[::-1], live[::-1]))

    likely = nlargest(200, stored, key=overlap)  # difflib would be too slow on all keys.
    if live in likely or len(live) > 1000:
        return None
    close = difflib.get_close_matches(live, likely, n=1, cutoff=0.35)
    return f"The stored key nearest to {live!r} is {close[0]!r}." if close else None
