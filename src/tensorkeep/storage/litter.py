"""Recognises what Git, editors, file browsers and failed downloads leave in a checkpoint's folder."""

from __future__ import annotations

import re

from tensorkeep.storage.folder import FileReader

LFS_POINTER = b"version https://git-lfs"
LFS_FINDING = "is a Git LFS pointer, not the file itself (fetch it with `git lfs pull`)"

_LITTER = re.compile(
    r"\.DS_Store|\._.+|[Tt]humbs\.db|[Dd]esktop\.ini|\.directory|Icon\r|.+[:\uf03a]Zone\.Identifier"
)
_OF_A_TOOL = re.compile(
    r"\.git(attributes|ignore|keep)?|\.ipynb_checkpoints|\.idea|\.vscode|__MACOSX|.+~|\..+\.sw[nop]|#.+#"
    r"|\.nfs\w+|\.fuse_hidden\w+"
)


def is_litter(name: str) -> bool:
    """Says whether a file browser makes a file of this name by itself, so that nobody would miss it."""
    return _LITTER.fullmatch(name) is not None


def is_incidental(name: str) -> bool:
    """Says whether the name is litter, or belongs to Git, an editor or the file system."""
    return is_litter(name) or _OF_A_TOOL.fullmatch(name) is not None


def is_lfs_pointer(file: FileReader) -> bool:
    """Says whether a clone has left a pointer in the file's place."""
    return len(LFS_POINTER) < file.size < 1024 and file.read(0, len(LFS_POINTER)) == LFS_POINTER


def size_finding(name: str, file: FileReader, expected: int) -> str:
    """Returns a clause that says why a file has another size than it was written with."""
    if is_lfs_pointer(file):
        return f"{name} {LFS_FINDING}"
    cut = ", as after a copy or a download that was cut short" if file.size < expected else ""
    return f"{name} has {file.size} bytes instead of {expected}{cut}"
