"""The table of other programs' formats, and the choice of a reader for a path.

To add a format:

1. Write one module (or package) in this folder, with these functions:

       recognises(at: Location) -> bool
           Says whether the path is of this format. It goes by the content, is quick, and needs no
           optional dependency, since it is also asked about the files of other formats.
       read(at: Location, step: int | None) -> StoredCheckpoint
           Lists the tensors without reading them. `numpy.py` is a short example. `step` is always
           `None` unless the module has `steps_in`.
       steps_in(at: Location) -> dict[float, Location]
           Only if the format has runs. Returns the location of each step in a run's folder.
       write(at: Location, tree: Tree, metadata: dict, **options) -> None
           Only if the format is written. `common/export.py` makes the files appear atomically.
       holds_metadata(name, value) -> bool
           Only if `write` can store metadata. Says whether it can store this item.

2. Add a row to `FORMATS`. The first row whose module recognises a path reads it.

That is all: the functions and the command line take their formats from the table. Only a new *option* of
`write` needs more, namely a keyword of `tensorkeep.save`.

Every save imports this file, so it imports no format. A module is imported, by name, when it is first needed.
"""

import importlib
from typing import Any, NamedTuple

from tensorkeep.formats.common.location import Location
from tensorkeep.tree.stored import StoredCheckpoint
from tensorkeep.util.steps import require_no_step


class Format(NamedTuple):
    """What must be known of a format before its module is imported."""

    name: str
    """What a user passes as `format=`."""
    module_name: str
    """Its module in this folder."""
    is_written: bool = False
    """Whether the module has `write`."""
    suffixes: tuple[str, ...] = ()
    """The suffixes of a path that make a save choose this format."""
    unwritten_suffixes: tuple[str, ...] = ()
    """The suffixes of files that are only read. A save refuses them, so that no file has a false suffix."""
    options: tuple[str, ...] = ()
    """The keywords of `tensorkeep.save` that are passed on to `write`."""

    def module(self) -> Any:
        """Imports the format's module, and returns it."""
        return importlib.import_module(f"tensorkeep.formats.{self.module_name}")


# TensorFlow's data files have no header, so it must see a file before the formats that go by the first bytes.
FORMATS = (
    Format("huggingface", "huggingface", is_written=True, options=("max_shard_bytes",)),
    Format(
        "tensorflow", "tensorflow", is_written=True, options=("max_shard_bytes", "object_graph", "state_file")
    ),
    Format("dcp", "dcp"),
    Format("safetensors", "safetensors", is_written=True, suffixes=(".safetensors",)),
    Format("torch", "torch", is_written=True, suffixes=(".pt", ".pth")),
    Format("keras", "keras", unwritten_suffixes=(".h5", ".hdf5", ".keras")),
    Format("npz", "numpy", is_written=True, suffixes=(".npz",), unwritten_suffixes=(".npy",)),
    Format("orbax", "orbax"),  # before Flax's, since a run may have steps of both
    Format("flax", "flax", unwritten_suffixes=(".msgpack",)),
    Format("stable-baselines", "stable_baselines"),
    Format("pickle", "pickled"),
)

_UNSUPPORTED_SUFFIXES = (".onnx", ".gguf", ".tflite")  # neither read nor written


def written_formats() -> dict[str, Format]:
    """Returns the formats that can be written, by name."""
    return {each.name: each for each in FORMATS if each.is_written}


def format_for_suffix(suffix: str) -> Format | None:
    """Returns the format that a save chooses for a suffix in lower case, such as ".pt"."""
    return next((each for each in FORMATS if suffix in each.suffixes), None)


def is_unwritten_suffix(suffix: str) -> bool:
    """Says whether a suffix in lower case names a format that cannot be written."""
    return suffix in _UNSUPPORTED_SUFFIXES or any(suffix in each.unwritten_suffixes for each in FORMATS)


def reader_for(at: Location, excluding: str | None = None) -> Any:
    """Returns the module of the first format that recognises a path, or `None`. `excluding` is a name."""
    readers = (each.module() for each in FORMATS if each.name != excluding)
    return next((reader for reader in readers if reader.recognises(at)), None)


def open_file(at: Location, step: int | None = None, excluding: str | None = None) -> StoredCheckpoint:
    """Opens a file, folder or prefix in whichever format it has, or raises an error that says what it is."""
    from tensorkeep.formats import unread

    unread.refuse_known(at)
    reader = reader_for(at, excluding)
    if reader is None:
        raise unread.explain(at)
    if not hasattr(reader, "steps_in"):
        require_no_step(at, step)
    stored: StoredCheckpoint = reader.read(at, step)
    return stored
