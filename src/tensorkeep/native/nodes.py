"""Encodes a tree as the tables of a manifest (nodes, specs and layouts), and decodes it again."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorkeep.native import plain
from tensorkeep.native.checks import require
from tensorkeep.tree.dtypes import STRING, describe_dtype, little_endian, parse_dtype
from tensorkeep.tree.entry import Entry, Spec, Tensor, Value
from tensorkeep.tree.layouts import Layout, Row, fault_in_tiling
from tensorkeep.tree.nodes import Branch, Node
from tensorkeep.tree.regions import Region

Tables = dict[str, Any]

_MOST_AXES = 64
_MOST_OWN_TILES = 1 << 16  # in a row of one writer


class RankMark(Entry):
    """A stand-in for what each of `ranks` has under `key` in its own tree. `None` means all ranks."""

    __slots__ = ("key", "ranks")

    def __init__(self, key: str, ranks: Sequence[int] | None = None) -> None:
        self.key = key
        self.ranks = ranks


def encode_tree(
    root: Node, placed: int | Mapping[Tensor, int | Layout] = 0
) -> tuple[Tables, dict[Node, int]]:
    """Returns the tables of a tree, and the number of each node in them.

    `placed` is the one writer of all tensors, or gives each tensor's writer or layout.
    """
    numbers: dict[Node, int] = {root: 0}
    order: list[Node] = [root]
    specs: dict[tuple[Spec, int | Layout], int] = {}
    nodes: list[Any] = []
    for node in order:  # The list grows as children are met.
        if isinstance(node, Tensor):
            spec = node.spec, placed if isinstance(placed, int) else placed[node]
            nodes.append(specs.setdefault(spec, len(specs)))
        elif isinstance(node, Value):
            nodes.append({"value": plain.encode(node.value)})
        elif isinstance(node, Branch):
            for child in node.children.values():
                if child not in numbers:
                    numbers[child] = len(order)
                    order.append(child)
            record: dict[str, Any] = {
                "kind": node.kind,
                "names": plain.encode(list(node.children)),
                "children": [numbers[child] for child in node.children.values()],
            }
            if node.notes:
                record["notes"] = {name: plain.encode(note) for name, note in node.notes.items()}
            nodes.append(record)
        elif isinstance(node, RankMark):
            nodes.append({"per_rank": node.key} | ({} if node.ranks is None else {"ranks": node.ranks}))
    layouts: dict[int | Layout, int] = {}
    described = [
        {
            "dtype": describe_dtype(spec.dtype),
            "shape": spec.shape,
            "traits": spec.traits,
            "layout": layouts.setdefault(layout, len(layouts)),
        }
        for spec, layout in specs
    ]
    return {"nodes": nodes, "specs": described, "layouts": list(map(_encode_layout, layouts))}, numbers


def _encode_layout(layout: int | Layout) -> list[dict[str, Any]]:
    """Returns the rows of a layout as JSON data. A tensor that one writer has whole needs no region."""
    if isinstance(layout, int):
        return [{"writer": layout}]
    return [
        {"writer": row.writer, **row.first._asdict()}
        | ({"length": row.length, "axis": row.axis, "stride": row.stride} if row.length > 1 else {})
        for row in layout.rows
    ]


def decode_tree(
    tables: Tables,
    writers: int,
    new_tensor: Callable[[Spec, int | Layout], Tensor],
    new_ranks: Callable[[str, Sequence[int]], Node] | None,
) -> list[Node]:
    """Returns the nodes by number, the root first. Raises `ValueError` or the like for malformed tables.

    `new_tensor` makes a tensor of its spec and its writer or layout. `new_ranks` makes the node for a
    `RankMark`, and is `None` for a rank's own tree, which may have none.
    """
    layouts = dict(enumerate(_decode_layout(rows, writers) for rows in tables["layouts"]))
    specs = dict(enumerate((_decode_spec(record), layouts[record["layout"]]) for record in tables["specs"]))
    for shape, layout in {(spec.shape, layout) for spec, layout in specs.values() if type(layout) is Layout}:
        fault = fault_in_tiling(shape, [row.span for row in layout.rows])
        require(not fault, f"a layout does not fit its tensor: {fault}")
    require(all(type(at) is int or spec.dtype != STRING for spec, at in specs.values()), "strings are split")
    nodes: list[Node] = []
    branches: list[tuple[Branch, Any]] = []
    for record in tables["nodes"]:
        if type(record) is int:
            nodes.append(new_tensor(*specs[record]))
        elif "value" in record:
            nodes.append(Value(plain.decode(record["value"])))
        elif "per_rank" in record and new_ranks:
            ranks = record.get("ranks", range(writers))
            require("ranks" not in record or _are_writers(ranks, writers), "an entry names no writer")
            nodes.append(new_ranks(str(record["per_rank"]), ranks))
        else:
            require(type(record["kind"]) is str, "a container has no kind")
            notes = {name: plain.decode(note) for name, note in record.get("notes", {}).items()}
            require(_are_names(notes, "role", "class"), "a container's role or class is no name")
            branch = Branch(record["kind"], {}, notes)
            nodes.append(branch)
            branches.append((branch, record))
    for branch, record in branches:
        numbers = record["children"]
        require(min(numbers, default=0) >= 0, "a node's number is negative")
        branch.children = dict(
            zip(plain.decode(record["names"]), map(nodes.__getitem__, numbers), strict=True)
        )
        require(len(branch.children) == len(numbers), "a container has a name twice")
    require(nodes, "there is no root")
    return nodes


def _decode_spec(record: Any) -> Spec:
    shape, dtype = tuple(record["shape"]), parse_dtype(record["dtype"])
    require(len(shape) <= _MOST_AXES and _are_counts(shape), "a shape is impossible")
    require(math.prod(filter(None, shape)) * (dtype.itemsize or 1) < 2**63, "a shape is too large")
    require(dtype.subdtype is None, "a dtype has a shape")
    traits = dict(record["traits"])
    require(_are_names(traits, "framework", "device", "element"), "a trait is no name")
    if "byte_order" in traits:
        require(little_endian(parse_dtype(traits["byte_order"])) == dtype, "a byte order is another dtype's")
    return Spec(dtype, shape, traits)


def _decode_layout(records: Any, writers: int) -> int | Layout:
    if len(records) == 1 and "offset" not in records[0]:
        require(_are_writers([records[0]["writer"]], writers), "a layout names no writer")
        return int(records[0]["writer"])
    rows = []
    for record in records:
        first = Region(tuple(record["offset"]), tuple(record["shape"]))
        repeats = (record["length"], record["axis"], record["stride"]) if "length" in record else ()
        row = Row(record["writer"], first, *repeats)
        is_possible = (
            _are_counts([*first.offset, *first.shape, row.length, row.axis])
            and row.span.size
            and len(first.offset) == len(first.shape)
            and row.axis < max(1, len(first.shape))
            and (row.stride or row.length <= _MOST_OWN_TILES)
        )
        require(is_possible, "a layout is impossible")
        last = row.writer + (row.length - 1) * row.stride
        require(_are_writers([row.writer, last], writers), "a layout names no writer")
        rows.append(row)
    return Layout(rows)


def _are_names(record: dict[str, Any], *members: str) -> bool:
    return all(type(record[each]) is str for each in members if each in record)


def _are_counts(numbers: Sequence[Any]) -> bool:
    return all(type(each) is int and each >= 0 for each in numbers)


def _are_writers(numbers: Sequence[Any], writers: int) -> bool:
    return bool(numbers) and _are_counts(numbers) and max(numbers) < writers
