"""JAX. This package is imported only once the program has imported jax."""

from tensorkeep.state.adapter import Adapter


class JaxAdapter(Adapter):
    name = "jax"
