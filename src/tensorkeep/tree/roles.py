"""The values of a branch's note `role`, which says what kind of object the branch was.

They are stored in manifests, so none may change. docs/format.md describes each.
"""

DATACLASS = "dataclass"
NAMEDTUPLE = "namedtuple"
OBJECT = "object"
TRACKABLE = "trackable"
SAVER = "saver"
PER_RANK = "per_rank"
LOADER = "loader"
RANDOM_STATE = "random_state"

MODULE = "module"
OPTIMIZER = "optimizer"
KERAS_OPTIMIZER = "keras.Optimizer"
GRADIENTS = "gradients"
PYTREE = "pytree"
TORCH_SPARSE = "torch.sparse"
TORCH_QUANTIZED = "torch.quantized"
TORCH_SUBCLASS = "torch.subclass"
SUBCLASS_HEADER = "__tensor__"
"""The child of a tensor subclass that has its class, shape, dtype and context."""

PYTHON_RANDOM = "python.Random"
NUMPY_GENERATOR = "numpy.Generator"
NUMPY_BIT_GENERATOR = "numpy.BitGenerator"
NUMPY_RANDOM_STATE = "numpy.RandomState"
TORCH_GENERATOR = "torch.Generator"

RECORDS = (DATACLASS, NAMEDTUPLE)
"""Objects that can be made again from their fields alone."""

NUMPY_GENERATORS = (NUMPY_GENERATOR, NUMPY_BIT_GENERATOR, NUMPY_RANDOM_STATE)
GENERATORS = (PYTHON_RANDOM, *NUMPY_GENERATORS, TORCH_GENERATOR)
