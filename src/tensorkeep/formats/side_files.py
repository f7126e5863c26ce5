"""Reads the files that go beside an export's weights, such as a tokenizer's, from another model's folder."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import closing

from tensorkeep.errors import NotFoundError, UnsupportedError, first_few, warn
from tensorkeep.formats.common.location import Location
from tensorkeep.storage.litter import LFS_POINTER

MOST_FILE_BYTES, MOST_BYTES = 64 * 10**6, 256 * 10**6

_LEFT_OUT = re.compile(
    # Weights, and what a Trainer pickles: its optimizer, scheduler, scaler, generators and arguments.
    r".*\.(safetensors|bin|pt|pth|ckpt|pkl|h5|hdf5|keras|msgpack|np[yz]|distcp|gguf|ot|pb|tflite|onnx\w*)"
    r"|.*\.(onnx\.data|index|meta|data-\d+-of-\d+|index(\.\w+)?\.json|pending|writing)"
    # What would make the export look like an adapter, a pipeline, or a checkpoint of a run.
    r"|(adapter_config|model_index|trainer_state|manifest|tensorkeep)\.json|events\.out\.tfevents.*|\..*",
    re.IGNORECASE,
)
# What a Trainer leaves in its `output_dir`, where the tokenizer is a level further down.
_ABOUT_A_MODEL = re.compile(r"README\.md|\w+_results\.json|_tensorkeep-.*")
_OF_A_TOKENIZER = re.compile(r".*(token|vocab|merges|piece|tekken).*", re.IGNORECASE)
# Chat templates, and the further modules of sentence-transformers, such as 1_Pooling.
_SUBFOLDER = re.compile(r"additional_chat_templates|\d+_[A-Z]\w*")


def read(folder: Location) -> dict[str, bytes]:
    """Returns the contents of a folder's small files, by their paths in it. Links are followed."""
    if folder.names is None:
        raise NotFoundError(
            f"Cannot take files from {folder}: it is no folder. For a model of the hub, give the path that "
            "huggingface_hub.snapshot_download() returns."
        )
    files: dict[str, bytes] = {}
    for path, at in _files_in(folder):
        with closing(at.open()) as file:
            if file.size > MOST_FILE_BYTES and not _OF_A_TOKENIZER.fullmatch(at.name):
                warn(f"{at} is not copied, since it has over {MOST_FILE_BYTES // 10**6} MB.")
                continue
            if file.size > MOST_FILE_BYTES or file.size + sum(map(len, files.values())) > MOST_BYTES:
                raise UnsupportedError(
                    f"Cannot take {at}: the limit is {MOST_FILE_BYTES // 10**6} MB a file, and "
                    f"{MOST_BYTES // 10**6} MB in all. Copy the files yourself."
                )
            files[path] = bytes(file.read(0, file.size))
        if files[path].startswith(LFS_POINTER):
            raise UnsupportedError(f"Cannot take {at}: it is only a pointer of Git LFS. Run `git lfs pull`.")
    if all(map(_ABOUT_A_MODEL.fullmatch, files)):
        raise NotFoundError(
            f"Cannot take files from {folder}: it has no tokenizer or config, only "
            f"{first_few(folder.names, 5) or 'an empty folder'}. A Trainer keeps them in each checkpoint-N, "
            "and the hub's cache in snapshots/*."
        )
    return files


def _files_in(folder: Location, prefix: str = "") -> Iterator[tuple[str, Location]]:
    for name in folder.names or ():
        if _LEFT_OUT.fullmatch(name):
            continue
        at = folder.inside(name)
        if at.names is not None:
            if not prefix and _SUBFOLDER.fullmatch(name):
                yield from _files_in(at, f"{name}/")
        elif at.head is None:
            raise NotFoundError(f"Cannot take {at}: it is a link to nothing. Download the folder again.")
        else:
            yield prefix + name, at
