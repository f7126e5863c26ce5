"""Every file name of a checkpoint is made and recognised here."""

import os
import re

MANIFEST = "manifest.json"
SAVE_ID = re.compile(r"[0-9a-f]{16}")

_MARK = re.compile(r"by-([0-9a-f]{16})-([1-9]\d{0,8})\.writing")
_OF_A_SAVE = re.compile(
    rf"({SAVE_ID.pattern})(-\d+-\d+\.safetensors|-\d+\.index\.json|\.pending|-{_MARK.pattern})"
)
_LEFT_BY_THE_SYSTEM = re.compile(r"\.nfs\w+|\.fuse_hidden\w+|\.DS_Store|\._.+|Thumbs\.db|\.tensorkeep-claim")


def new_save_id() -> str:
    return os.urandom(8).hex()  # not from `random`: a save must not change the run


def data_name(save_id: str, writer: int, number: int) -> str:
    return f"{save_id}-{writer}-{number}.safetensors"


def index_name(save_id: str, writer: int) -> str:
    return f"{save_id}-{writer}.index.json"


def pending_manifest_name(save_id: str) -> str:
    return f"{save_id}.pending"


def mark_name(save_id: str, machine: str, process: int) -> str:
    return f"{save_id}-by-{machine}-{process}.writing"


def writer_of(name: str) -> tuple[str, int] | None:
    """The machine and the process that a mark names, if this is one."""
    match = _MARK.search(name)
    return (match[1], int(match[2])) if match else None


def save_id_of(name: str) -> str | None:
    """The save that wrote the file of this name, if one did."""
    match = _OF_A_SAVE.fullmatch(name)
    return match[1] if match else None


def is_index(name: str) -> bool:
    return name.endswith(".index.json") and save_id_of(name) is not None


def is_foreign(name: str) -> bool:
    return name != MANIFEST and not save_id_of(name) and not _LEFT_BY_THE_SYSTEM.fullmatch(name)
