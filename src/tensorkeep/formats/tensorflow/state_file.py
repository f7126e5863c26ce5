"""Reads and writes the text file `checkpoint`, in which a run names its latest checkpoint.

People often edit it by hand, so it is read leniently.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from tensorkeep.formats.common.location import Location

_MOST_BYTES = 16 << 20
# No path is longer than this, and looking for the quotes in a huge line would take gigabytes.
_FIELD = re.compile(r"[ \t]*(model_checkpoint_path|all_model_checkpoint_paths)[ \t]*:(.{0,65536})$")
_QUOTED = re.compile(r""""((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'""")
# These are a word processor's quotes, in Unicode or in cp1252.
_CURLY_QUOTED = re.compile(r"[\u201c\udc93](.*)[\u201d\udc94]")
_ESCAPE = re.compile(rb"\\([0-3]?[0-7]{1,2}|x[0-9a-fA-F]{1,2}|[abfnrtv\\'\"?])")
_LETTERS = dict(zip(b"abfnrtv", b"\a\b\f\n\r\t\v", strict=True))


class Mention(NamedTuple):
    """A path in a state file, as it stands between the quotes."""

    written: str

    def readings(self) -> list[str]:
        """Returns what the path may mean, the proper reading first.

        The others are for Windows users, who type single backslashes and save in cp1252.
        """
        written = self.written.encode(errors="surrogateescape")
        spellings = [_ESCAPE.sub(_unescaped, written), written]
        readings = [*map(os.fsdecode, spellings), *(each.decode("cp1252", "replace") for each in spellings)]
        return list(dict.fromkeys(readings))


class State(NamedTuple):
    """The paths in a state file: the latest checkpoint, and all that it lists."""

    latest: Mention | None
    listed: list[Mention]


def is_state_file(at: Location) -> bool:
    """Says whether a file has one of a state file's fields near its beginning."""
    return bool(at.head) and any(map(_FIELD.match, _lines(at.head or b"")))


def read_state(at: Location) -> State:
    """Reads a state file, passing over whatever it does not understand. A missing file names nothing."""
    if at.head is None:
        return State(None, [])
    with closing(at.open()) as file:
        data = bytes(file.read(0, min(file.size, _MOST_BYTES)))
    latest, listed = None, []
    for field in filter(None, map(_FIELD.match, _lines(data))):
        value = field[2].strip()
        quoted = _QUOTED.match(value) or _CURLY_QUOTED.match(value)
        written = "".join(quoted.groups("")) if quoted else value.partition("#")[0].strip()
        if written and field[1] == "model_checkpoint_path":
            latest = Mention(written)
        elif written:
            listed.append(Mention(written))
    return State(latest, listed)


def state_text(prefixes: Sequence[str]) -> bytes:
    """Returns a state file for prefixes that are relative to its folder, the latest last."""
    # Every foreign file that is opened passes through this module, and few need protobuf.
    from google.protobuf.text_encoding import CEscape

    escaped = [CEscape(os.fsencode(prefix), False) for prefix in prefixes]
    lines = [f'model_checkpoint_path: "{escaped[-1]}"\n']
    lines += [f'all_model_checkpoint_paths: "{prefix}"\n' for prefix in escaped]
    return "".join(lines).encode()


def _lines(data: bytes) -> list[str]:
    """Splits text into lines. Editors on Windows may have saved it as UTF-16, or with a byte order mark."""
    encoding = json.detect_encoding(data)
    # Bytes that are not UTF-8 must survive, since `Mention.readings` tries them as cp1252.
    text = data.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")
    return re.split(r"[\r\n]", text.replace("\ufeff", ""))


def _unescaped(escape: re.Match[bytes]) -> bytes:
    code = escape[1]
    if code.isdigit():
        return bytes([int(code, 8)])
    return bytes([int(code[1:], 16) if code.startswith(b"x") else _LETTERS.get(code[0], code[0])])
