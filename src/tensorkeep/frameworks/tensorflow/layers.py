"""The layers of tf-keras. Some have state that they hide from TensorFlow's checkpoints."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tensorkeep.errors import warn
from tensorkeep.frameworks.tensorflow.dtypes import spec_of
from tensorkeep.frameworks.tensorflow.objects import ObjectPlace
from tensorkeep.frameworks.tensorflow.tensors import Constant, Values
from tensorkeep.frameworks.tensorflow.variables import unwrapped
from tensorkeep.source.entry import Spec, Tensor
from tensorkeep.source.tree import Node, edges, join
from tensorkeep.state.stateful import Order

if TYPE_CHECKING:
    from tensorkeep.state.build import Builder
    from tensorkeep.state.plan import Plan
    from tensorkeep.state.walk import Walk

_GENERATOR = "_random_generator"
_VOCABULARY = "vocabulary"


class LayerPlace(ObjectPlace):
    def unfold(self, key: str, walk: Walk) -> None:
        super().unfold(key, walk)
        tracked = set(self.children)
        self._add_hidden(key, walk)
        self._hidden = [name for name in self.children if name not in tracked]
        if self._hidden:
            self.note("untracked", self._hidden)
            self.is_hollow = False

    def _add_hidden(self, key: str, walk: Walk) -> None:
        self.adopt_tracked([(_GENERATOR, vars(self.target).get(_GENERATOR))], key, walk)

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        for name in self._hidden:
            for hidden_key, place in edges(self.children[name], join(key, name)):
                if isinstance(place, Values):
                    place.bookkeeping = True  # TensorFlow's own files lack it
                    plan.postpone(Order.TENSOR, partial(_report_if_absent, place, hidden_key, plan))
        super().match(stored, key, plan)

    def finish(self, builder: Builder) -> None:
        super().finish(builder)
        if any(isinstance(child, Values) and child in builder.plan.taken for child in self.children.values()):
            builder.later(Order.OBJECT, self, partial(self._refresh, builder))

    def copy_into(self, copies: dict[int, Any]) -> None:
        super().copy_into(copies)
        for wrapper in self.tracked().values():  # a deep copy would lose its mixed precision
            if (variable := unwrapped(wrapper)) is not wrapper and id(variable) in copies:
                copies.setdefault(id(wrapper), type(wrapper)(copies[id(variable)]))

    def _refresh(self, builder: Builder) -> None:
        """A layer such as `Normalization` computes with copies of its variables."""
        taken = (builder.plan.taken.get(child) for child in self.children.values())
        if all(node.spec.nbytes for node in taken if isinstance(node, Tensor)):  # else it is not adapted yet
            self.target.finalize_state()


def _report_if_absent(place: Values, key: str, plan: Plan) -> None:
    if plan.node_for(place) is None and not plan.is_spent(place, key) and not plan.skip.covers(key, place):
        plan.surprises.append(f"{key} is not in the checkpoint, and keeps its value.")


class _Vocabulary(Constant):
    def __init__(self, tokens: Any) -> None:
        super().__init__(tokens, spec_of(tokens.dtype, tuple(tokens.shape)), tokens.dtype, tokens)

    def accepts(self, spec: Spec) -> bool:
        return spec.same_elements(self.spec) and len(spec.shape) == 1


class LookupPlace(LayerPlace):
    """A vocabulary that `adapt` has found is only in a static table."""

    def _add_hidden(self, key: str, walk: Walk) -> None:
        if not self.target._has_input_vocabulary:
            self.add(_VOCABULARY, _Vocabulary(self._tokens()))

    def _tokens(self) -> Any:
        layer = self.target
        if not layer.lookup_table.size():
            return tf.zeros([0], layer.vocabulary_dtype)
        tokens, numbers = layer.lookup_table.export()[:: -1 if layer.invert else 1]
        return tf.gather(tokens, tf.argsort(numbers))

    def _refresh(self, builder: Builder) -> None:
        layer = self.target
        if vocabulary := self.children.get(_VOCABULARY):
            live, stored = vocabulary.target, builder.result(vocabulary)
            if not np.array_equal(live, stored):
                layer.lookup_table = layer._lookup_table_from_tokens(stored)
                if len(live):
                    warn(f"The layer {layer.name!r} has another vocabulary now. Compile its model again.")
        if layer.lookup_table.size():  # or its size would be fixed before it is adapted
            layer.finalize_state()


def kind_of_layer(cls: type) -> type[LayerPlace] | None:
    """By its methods, so as not to import tf-keras."""
    if not (issubclass(cls, tf.Module) and hasattr(cls, "finalize_state")):
        return None
    return LookupPlace if hasattr(cls, "_lookup_table_from_tokens") else LayerPlace
