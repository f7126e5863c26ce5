"""Every file name of a checkpoint is made and recognised here."""

import os
import re

from tensorkeep.storage import litter, owners

MANIFEST = "manifest.json"
SAVE_ID = re.compile(r"[0-9a-f]{16}")

_OF_A_SAVE = re.compile(
    rf"({SAVE_ID.pattern})(-\d+-\d+\.safetensors|-\d+\.index\.json|\.pending|-{owners.SIGNATURE.pattern}\.writing)"
)


def new_save_id() -> str:
    """Returns a random id, which begins the name of each file of one save."""
    return os.urandom(8).hex()  # Drawing from `random` would change the run's random stream.


def data_name(save_id: str, writer: int, number: int) -> str:
    """Returns the name of one of a writer's data files."""
    return f"{save_id}-{writer}-{number}.safetensors"


def index_name(save_id: str, writer: int) -> str:
    """Returns the name of the file that says which bytes a writer's data files hold."""
    return f"{save_id}-{writer}.index.json"


def pending_manifest_name(save_id: str) -> str:
    """Returns the name that a manifest has until it is committed."""
    return f"{save_id}.pending"


def mark_name(save_id: str) -> str:
    """Returns the name of the empty file that says this process is writing or deleting a save's files."""
    return f"{save_id}-{owners.signature()}.writing"


def is_mark(name: str) -> bool:
    """Says whether the name is one that `mark_name` gives, in any process."""
    return name.endswith(".writing") and save_id_of(name) is not None


def save_id_of(name: str) -> str | None:
    """Returns the id of the save that wrote the file of this name, or `None` if no save did."""
    match = _OF_A_SAVE.fullmatch(name)
    return match[1] if match else None


def is_foreign(name: str) -> bool:
    """Says whether a file of this name comes from neither tensorkeep nor a tool that has only looked."""
    is_ours = name == MANIFEST or save_id_of(name) or owners.is_temporary(name)
    return not is_ours and name != ".tensorkeep-claim" and not litter.is_incidental(name)
