"""The Zarr codec of dosage chunks, with which other programs can read a store through `zarr`."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from zarr.abc.codec import ArrayBytesCodec
from zarr.registry import register_codec

from ooc.kernels.encoding.dosage_codes import decode_chunk, encode_dosage_chunk

CODEC_NAME = "ooc.dosage_codes"


@dataclass(frozen=True)
class DosageCodec(ArrayBytesCodec):
    """The encoding that `kernels.encoding.dosage_codes` defines."""

    is_fixed_size = False

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls()

    def to_dict(self) -> dict[str, Any]:
        return {"name": CODEC_NAME}

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError("The size of an encoded chunk depends on its values.")

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        dosages = np.empty(chunk_spec.shape, np.uint16)
        if not decode_chunk(chunk_data.to_bytes(), dosages):
            raise ValueError(f"The chunk is not an encoding of {chunk_spec.shape} dosages.")
        return chunk_spec.prototype.nd_buffer.from_numpy_array(dosages)

    async def _encode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        words = encode_dosage_chunk(np.require(chunk_data.as_numpy_array(), np.uint16, ["C", "W"]))
        return chunk_spec.prototype.buffer.from_bytes(words.tobytes())


register_codec(CODEC_NAME, DosageCodec)
