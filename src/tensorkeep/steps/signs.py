"""Finds signs that a folder has held a run, though it has no step to resume from.

A resume must not take such a folder for a new run, and silently start again from step 0.
"""

from __future__ import annotations

import re
from collections import Counter

from tensorkeep.native import names
from tensorkeep.native.leftovers import files_by_save
from tensorkeep.steps.folder import Run, position_of, step_name
from tensorkeep.storage import Folder

BROKEN_LINK = "a link to a folder that is not there"

# The first suffixes mean a checkpoint. The second may as well belong to a data set.
_WEIGHTS = r"(?:pth?|ckpt|safetensors|keras|h5|hdf5|msgpack|eqx|distcp|data-\d+-of-\d+)(?:\.tar|\.gz|\.zst)?"
_WEIGHTS_OR_DATA = r"bin|npz|pkl|pickle|tar(?:\.gz|\.zst)?|tgz|zip|index|meta"
# This splits a name into its stem and a suffix of the first kind, of the second kind, or of neither.
_NAME = re.compile(rf"(?is)(.+?)(?:\.(?:({_WEIGHTS})|({_WEIGHTS_OR_DATA})|([a-z]\w{{0,5}})))?")
_WORDS = "checkpoint|ckpt|chkpt|step|epoch|iter|iteration|update|snapshot|model|weight|param|state|save"
_COUNTED = re.compile(rf"(?i)(?:{_WORDS})s?[-_=. ]?\d+(?![a-z\d])|\d[-_]?(?:step|epoch|iter)")
_LATEST = re.compile(r"(?i)(?:(?:checkpoint|ckpt|model)[-_])?(?:last|latest)(?:[-_].+)?|checkpoint|ckpt")
_NUMBERED = re.compile(r"(?s)(.*[-_]|)(\d+)")
_DATA = "data(?:set)?|shard|part|batch|sample|pred(?:iction)?|embed(?:ding)?|feat(?:ure)?|cached?"
# The numbers of shards and data files are not steps.
_NO_STEP = re.compile(rf"(?i)-\d+-of-\d+|^(?:{_DATA})(?:e?s)?(?!\d*[a-z]|.*model)")
# These numbers count something other than steps, unless a word such as "epoch" says otherwise.
_OTHER_NUMBER = re.compile(
    r"(?i)(?:rank|fold|seed|cifar|tokenizer|vocab)[-_]?\d+|^pretrained.*"
    r"|(?:resnet|resnext|densenet|vgg|vit(?:[-_][a-z]+)?)[-_]?(?:1[1-9]|3[24]|50|101|121|152|169|20[01])(?!\d)"
)
_STATE_FILES = {
    "checkpoint",
    "latest",
    "last_checkpoint",
    "latest_checkpointed_iteration.txt",
    "trainer_state.json",
}
# These files mark a folder as a checkpoint of DCP, Orbax, TensorFlow or Trainer.
_MARKERS = {".metadata", "_CHECKPOINT_METADATA", "_METADATA", "saved_model.pb", "trainer_state.json"}
_USUAL_FOLDER = re.compile(r"(?i)checkpoints?|ckpts?|lightning_logs|version_\d+")
_MODELS_FOLDER = re.compile(r"(?i)weights|(?:saved_)?models")  # These may as well hold pretrained weights.
_MOST_FOLDERS = 20  # how many are looked into at each level
_MOST_LEVELS = 4


def lost_steps(run: Run) -> dict[str, str]:
    """Returns the step folders that have lost their manifests, each with a phrase for what is there instead.

    Killed saves do not count. Those have marked their files, or have got no further than their folder.
    """
    lost: dict[str, str] = {}
    empty = []
    for name in sorted(run.unfinished, key=position_of):
        folder, (branch, step) = run.folder.child(name), position_of(name)
        try:
            present = folder.names()
        except (FileNotFoundError, NotADirectoryError):
            if folder.is_link():
                lost[name] = BROKEN_LINK
            continue
        except PermissionError:
            lost[name] = "a folder that cannot be read"
            continue
        if names.MANIFEST in present:  # It has just been committed.
            continue
        if has_lost_checkpoint(present):
            lost[name] = f"data, but no {names.MANIFEST}"
        elif branch and not run.steps:
            lost[name] = "a save after going back, but no earlier step"
        elif name == step_name(step, []) and not files_by_save(present):
            empty.append(name)
    # A first save removes the empty folder of an earlier attempt, so killed saves leave at most one.
    if len(empty) > 1 and not run.steps:
        lost |= dict.fromkeys(empty, "none of a checkpoint's files")
    return lost


def has_lost_checkpoint(present: list[str]) -> bool:
    """Says whether a listing has the files of one of our checkpoints, other than those of a killed save."""
    return bool(_without_killed_saves(present, own_only=True))


def foreign_checkpoints(folder: Folder, present: list[str], levels: int = _MOST_LEVELS) -> list[str]:
    """Returns any tool's numbered checkpoints and state files, as paths from the folder, the highest last.

    It goes by names alone, so that it also finds those that are damaged, or in a format that is not read.
    """
    parsed = [match for name in present if not name.startswith(".") and (match := _NAME.fullmatch(name))]
    series = Counter((_series_of(each[1]), each[2] or each[3]) for each in parsed)
    found, unknown = [], []
    for name, stem, weights, weights_or_data, other in (each.group(0, 1, 2, 3, 4) for each in parsed):
        numbered = _NUMBERED.fullmatch(_OTHER_NUMBER.sub("x", stem))
        is_in_series = "#" in _series_of(stem) and series[_series_of(stem), weights or weights_or_data] > 1
        if _NO_STEP.search(stem):
            continue
        is_step = is_in_series or (numbered and _is_step_number(*numbered.groups()))
        if (weights and is_step) or (weights_or_data and is_in_series and re.search(r"[1-9]00+$", stem)):
            found.append(name)
        elif weights or weights_or_data:
            if _COUNTED.search(stem) or _LATEST.fullmatch(stem):
                found.append(name)
        elif name in _STATE_FILES or (
            not other and (numbered or _suggests_checkpoint(name) or _MODELS_FOLDER.fullmatch(name))
        ):
            unknown.append(name)
    for name in sorted(unknown, key=_by_number)[-_MOST_FOLDERS:]:
        found += _look_into(folder, name, levels)
    return sorted(found, key=_by_number)


def _series_of(stem: str) -> str:
    """Returns the name with "#" for each number that may be a step, which all files of a series share."""
    return re.sub(r"\d+", "#", _OTHER_NUMBER.sub("x", stem))


def _is_step_number(prefix: str, number: str) -> bool:
    """Says whether a number looks like a step, rather than a date or a size as in `vit_224`."""
    is_large = 2100 < int(number[:9]) < 10**7 and int(number).bit_count() > 1
    return not prefix or number.startswith("0") or number.endswith("00") or is_large


def _suggests_checkpoint(name: str) -> bool:
    return bool(_COUNTED.search(name) or _LATEST.fullmatch(name) or _USUAL_FOLDER.fullmatch(name))


def _look_into(folder: Folder, name: str, levels: int) -> list[str]:
    """Returns the checkpoints at or under a name that has no known suffix, and so may be a folder."""
    is_counted = bool(_COUNTED.search(name))
    try:
        present = _without_killed_saves(folder.child(name).names())
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return [name] if is_counted or name in _STATE_FILES else []
    holds_models = _MODELS_FOLDER.fullmatch(name)
    if not holds_models and (has_lost_checkpoint(present) or _MARKERS.intersection(present)):
        return [name]
    if (holds_models or _USUAL_FOLDER.fullmatch(name)) and levels > 1:
        return [f"{name}/{each}" for each in foreign_checkpoints(folder.child(name), present, levels - 1)]
    has_weights = any((match := _NAME.fullmatch(each)) and (match[2] or match[3]) for each in present)
    # A step of an early Orbax has no marker, but only its one item or its aggregate file.
    has_weights |= bool({"default", "checkpoint", "commit_success.txt"}.intersection(present))
    is_checkpoint = present and re.match("(?i)checkpoint|ckpt", name)
    return [name] if is_checkpoint or (has_weights and (_suggests_checkpoint(name) or name.isdigit())) else []


def _without_killed_saves(present: list[str], *, own_only: bool = False) -> list[str]:
    """Returns a listing without the files of killed saves. With `own_only`, only our files are left."""
    saves = files_by_save(present).values()
    own = [name for files in saves if not any(map(names.is_mark, files)) for name in files]
    return own if own_only else own + [name for name in present if names.is_foreign(name)]


def _by_number(name: str) -> tuple[list[int], str]:
    return [int(digits) for digits in re.findall(r"\d+", name)], name
