"""Write a GGUF file one tensor at a time, in a chosen type."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGUFValue, GGUFValueType

from llamalab._display import progress
from llamalab._errors import LlamalabError, brief
from llamalab.files import encoding
from llamalab.files.blocks import Array, Bytes
from llamalab.files.data_section import DataSection
from llamalab.files.disk import atomic, require_disk
from llamalab.files.keys import with_changes
from llamalab.files.mapping import unchanged
from llamalab.files.tensor import BLOCKS, Tensor, mapped_files, row_ranges, stored_bytes

FILE_TYPES = {
    "f32": gguf.LlamaFileType.ALL_F32,
    "f16": gguf.LlamaFileType.MOSTLY_F16,
    "bf16": gguf.LlamaFileType.MOSTLY_BF16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}
SURROGATE = re.compile("[\ud800-\udfff]")
ALWAYS_F32 = (
    "_norm.weight",
    "position_embd.weight",
    "ffn_gate_inp.weight",
    "ffn_gate_inp_shexp.weight",
    "ssm_conv1d.weight",
)
Encoder = Callable[[str, Array, str], Bytes]  # from a tensor's name, some of its rows and a type
Put = Callable[[str, int, np.ndarray], None]  # writes bytes into the named tensor, at an offset within it


class Pending(NamedTuple):
    """A tensor that has not been read yet."""

    shape: tuple[int, ...]
    rows: Callable[[int, int], Array] | None = None  # start to stop, as float32; a vector's rows are values
    encoded: Callable[[str], np.ndarray] | None = None  # or else all the bytes, in the type that is named
    type: str | None = None  # such as "Q6_K", for a file that has no one dtype
    original: Tensor | None = None  # the same values. If its type is the one wanted, its bytes are copied


class Contents(NamedTuple):
    metadata: dict[str, GGUFValue]
    tensors: dict[str, Pending]


def typed(value: Any) -> GGUFValue:
    """A Python value with the GGUF type that llama.cpp expects for it, unless it comes with its own."""
    if isinstance(value, GGUFValue):
        return value
    kinds = {bool: "BOOL", int: "UINT32", float: "FLOAT32", str: "STRING", list: "ARRAY"}
    return GGUFValue(value, GGUFValueType[kinds[type(value)]])


def type_for(name: str, shape: tuple[int, ...], dtype: str) -> str:
    """What is small and sensitive stays F32. Rows that blocks do not divide fall back to F16."""
    if len(shape) < 2 or name.endswith(ALWAYS_F32):
        return "F32"
    return "F16" if shape[-1] % BLOCKS[dtype.upper()][0] else dtype.upper()


def write(
    contents: Contents,
    target: Path,
    dtype: str | None,
    changes: Mapping[str, Any] | None = None,
    *,
    encode: Encoder = encoding.encode,
    first: Callable[[Put], None] | None = None,
    threads: int = 1,
) -> Path:
    """With a `dtype` outside FILE_TYPES, each tensor gets its own `type`. `changes` are to the metadata.

    `first` may write some tensors itself, in any order. The others are then encoded, `threads` at a time.
    """
    types, metadata = {name: str(t.type) for name, t in contents.tensors.items()}, dict(contents.metadata)
    if dtype in FILE_TYPES:
        types = {name: type_for(name, tensor.shape, dtype) for name, tensor in contents.tensors.items()}
        metadata["general.file_type"] = typed(int(FILE_TYPES[dtype]))
    if dtype:
        metadata["general.quantization_version"] = typed(gguf.GGML_QUANT_VERSION)
    if unknown := [name for name, kind in types.items() if kind not in BLOCKS]:
        raise LlamalabError(
            f"{brief(unknown[0])} has the type {types[unknown[0]]}, which the gguf package does not know. "
            "Upgrade it, or choose a file in another format."
        )
    sizes = {name: stored_bytes(tensor.shape, types[name]) for name, tensor in contents.tensors.items()}
    metadata = with_changes(metadata, changes or {})
    for key, value in metadata.items():
        _check_storable(key, value)
    total = sum(sizes.values())
    sources = mapped_files(tensor.original for tensor in contents.tensors.values())
    with atomic(target) as partial, unchanged(sources):
        require_disk(partial.parent, total)
        with closing(gguf.GGUFWriter(partial, "")) as writer:
            writer.kv_data = [metadata]
            for name, tensor in contents.tensors.items():
                kind = gguf.GGMLQuantizationType[types[name]]
                writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), sizes[name], raw_dtype=kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        with partial.open("rb+") as stream:
            section = DataSection(stream, sizes)
            if first:
                first(section.put)
            left = [name for name in contents.tensors if name not in section.begun]
            jobs = {name: _pieces(name, contents.tensors[name], types[name], encode) for name in left}
            total = sum(sizes[name] for name in left)
            delay = 0 if total > 2e7 else 5
            with progress(desc=f"Writing {dtype or target.name}", total=total, unit="B", delay=delay) as bar:
                section.fill(jobs, threads, on_done=lambda name: bar.update(sizes[name]))
    return target


def _check_storable(key: str, typed: GGUFValue) -> None:
    value = typed.value
    if typed.type == GGUFValueType.UINT32 and not 0 <= value < 2**32:
        raise LlamalabError(f"{key} is {brief(value)}, and GGUF's 32 bits hold only 0 to {2**32 - 1:,}.")
    if typed.type == GGUFValueType.FLOAT32 and value and math.isfinite(value):
        least, most = float(np.finfo(np.float32).smallest_subnormal), float(np.finfo(np.float32).max)
        if not least <= abs(value) <= most:
            raise LlamalabError(
                f"{key} is {value:g}, and GGUF's float32 holds only {least:.2g} to {most:.2g}."
            )
    for text in [key, *(value if isinstance(value, list) else [value])]:
        if isinstance(text, str) and SURROGATE.search(text):
            raise LlamalabError(f"{brief(key)} holds {brief(text)}, which is not valid Unicode.")


def stored_as(name: str, tensor: Pending, kind: str) -> np.ndarray:
    """All of a small tensor's bytes, in the type `kind`."""
    pieces = _pieces(name, tensor, kind, encoding.encode)
    return np.concatenate([piece.reshape(-1).view(np.uint8) for piece in pieces])


def _pieces(name: str, tensor: Pending, kind: str, encode: Encoder) -> Iterator[np.ndarray]:
    """A tensor's bytes in the type `kind`, a few rows at a time."""
    if (original := tensor.original) and original.type == kind and not original._big_endian:
        yield original.data
    elif tensor.encoded:
        yield tensor.encoded(kind)
    else:
        assert tensor.rows
        for start, stop in row_ranges(tensor.shape):
            yield from _encoded(name, tensor.rows(start, stop), kind, encode)


def _encoded(name: str, values: Array, kind: str, encode: Encoder) -> Iterator[np.ndarray]:
    if values.ndim > 2:  # one expert can be large, so it is encoded in pieces too
        values = values.reshape(-1, values.shape[-1])
    for start, stop in row_ranges(values.shape):
        yield encode(name, values[start:stop], kind)
