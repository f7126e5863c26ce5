"""Parses the JSON files that other programs keep beside their tensors."""

from __future__ import annotations

import json
from contextlib import closing
from typing import Any

from tensorkeep.errors import UnsupportedError
from tensorkeep.formats.common import limits
from tensorkeep.formats.common.blobs import Blob
from tensorkeep.formats.common.files import Files
from tensorkeep.formats.common.location import Location
from tensorkeep.storage.open_files import Damage
from tensorkeep.tree.entry import Value
from tensorkeep.tree.nodes import Branch, Node

# Three bytes of text can make a container of a hundred, so the limit on a header's size is not enough.
MOST_ITEMS = 4_000_000
MOST_NODES = 1_000_000  # for a file that becomes a tree, where each value also gets a node and a key


def parsed(blob: Blob, name: str, most: int = MOST_ITEMS) -> Any:
    """Returns what a JSON text of up to `most` values and containers holds. `name` is for errors."""
    limits.check_header(blob.size, name)
    text = blob.read()
    if sum(map(text.count, (b",", b"[", b"{"))) > most:
        raise UnsupportedError(f"{name} has over {most:,} items, which is the limit")
    try:
        return json.loads(text)
    except ValueError as error:
        raise Damage(f"{name} is cut short, or is not JSON ({error!s:.100})") from None
    except MemoryError:
        raise UnsupportedError(f"{name} does not fit in memory") from None


def parsed_file(at: Location, most: int = MOST_ITEMS) -> Any:
    """Returns what a JSON file holds, and leaves it closed."""
    with closing(Files(at, "json")) as files:
        file = files.open(at)
        return parsed(Blob(file, 0, file.size), f"{at.parent.name}/{at.name}", most)


def tree_of(value: Any, depth: int = 0) -> Node:
    """Returns the tree of parsed JSON, in which a list of scalars is one value."""
    limits.check_nesting(depth)
    if type(value) is dict:
        return Branch("dict", {name: tree_of(item, depth + 1) for name, item in value.items()})
    if type(value) is list and any(type(item) in (dict, list) for item in value):
        return Branch("list", {number: tree_of(item, depth + 1) for number, item in enumerate(value)})
    return Value(value)
