"""Variant tensors, such as an iterator's state. They are kept as the bytes that TensorFlow's saver writes."""

from __future__ import annotations

import uuid
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

from tensorkeep.source.entry import Buffer, Spec

ELEMENT = "tf.variant"
_CHECKSUM_BYTES = 4


def spec_of(shape: tuple[int, ...] = (), size: int = 0) -> Spec:
    return Spec(np.dtype(np.uint8), (size,), {"element": ELEMENT, "tensorflow_shape": list(shape)})


def encode(variant: Any) -> Buffer:
    folder = f"ram://tensorkeep-{uuid.uuid4().hex}"
    try:
        tf.raw_ops.SaveV2(prefix=f"{folder}/v", tensor_names=["v"], shape_and_slices=[""], tensors=[variant])
        with tf.io.gfile.GFile(f"{folder}/v.data-00000-of-00001", "rb") as file:
            data = file.read()
    finally:
        for name in tf.io.gfile.glob(f"{folder}/*"):
            tf.io.gfile.remove(name)
    return Buffer(spec_of(tuple(variant.shape), len(data)), memoryview(data))


def decode(stored: Buffer) -> Any:
    """Each element is a varint length, a message and a checksum. The read has checked them all."""
    data, at, elements = stored.data, 0, []
    while at < len(data):
        length, start = _varint(data, at)
        one = TensorProto(dtype=tf.variant.as_datatype_enum)  # one by one, since a message ends at 2 GiB
        one.variant_val.add().ParseFromString(bytes(data[start : start + length]))
        elements.append(tf.io.parse_tensor(one.SerializeToString(), tf.variant))
        at = start + length + _CHECKSUM_BYTES
    return tf.reshape(tf.stack(elements), stored.spec.traits["tensorflow_shape"])


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    end = next(at for at in range(start, len(data)) if data[at] < 0x80) + 1
    return sum((byte & 0x7F) << 7 * digit for digit, byte in enumerate(data[start:end])), end
