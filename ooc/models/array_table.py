"""Encode structs that hold NumPy arrays as JSON, with each distinct array stored once."""

import hashlib
import math
from compression import zstd
from typing import Annotated, Any, Literal

import msgspec
import numpy as np


class EncodedArray(msgspec.Struct):
    dtype: Literal["|b1", "|i1", "|u1", "<i4", "<u8", "<f4", "<f8"]
    shape: Annotated[tuple[Annotated[int, msgspec.Meta(ge=0)], ...], msgspec.Meta(min_length=1, max_length=2)]
    data: bytes  # in C order, compressed with Zstandard

    def decode(self) -> np.ndarray:
        """Return the read-only array, or raise ValueError if `data` does not hold finite values of this shape."""
        byte_count = math.prod(self.shape) * np.dtype(self.dtype).itemsize
        try:
            data = zstd.ZstdDecompressor().decompress(self.data, byte_count + 1)
        except (zstd.ZstdError, OverflowError) as error:
            raise ValueError(f"an array cannot be decompressed ({error})") from None
        array = np.frombuffer(data, self.dtype).reshape(self.shape)
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ValueError("an array has a value that is not finite")
        return array


class ArrayTable(msgspec.Struct):
    """A JSON value in which each array is replaced by its index in `arrays`."""

    value: msgspec.Raw
    arrays: list[EncodedArray]

    @classmethod
    def from_value(cls, value: Any) -> ArrayTable:
        arrays: list[EncodedArray] = []
        indices: dict[tuple[Any, ...], int] = {}

        def add_array(array: np.ndarray) -> int:
            array = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
            data = array.reshape(-1).view(np.uint8).data
            index = indices.setdefault((array.dtype.str, array.shape, hashlib.sha256(data).digest()), len(arrays))
            if index == len(arrays):
                arrays.append(EncodedArray(array.dtype.str, array.shape, zstd.compress(data, level=1)))  # type: ignore[arg-type]
            return index

        return cls(msgspec.Raw(msgspec.json.encode(value, enc_hook=add_array)), arrays)

    def decode[T](self, value_type: type[T]) -> T:
        """Return the value. Equal arrays are one object. Raise ValueError or msgspec.DecodeError if it is invalid."""
        arrays = {index: encoded.decode() for index, encoded in enumerate(self.arrays)}

        def get_array(_: type, index: Any) -> np.ndarray:
            if index not in arrays:
                raise ValueError(f"there is no array {index!r}")
            return arrays[index]

        return msgspec.json.decode(self.value, type=value_type, dec_hook=get_array)
