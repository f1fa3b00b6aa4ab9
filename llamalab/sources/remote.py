"""What a model on the Hub says of itself, without its weights: its config.json, or its GGUF header."""

import numpy as np

from llamalab._errors import LlamalabError
from llamalab.files.header import MAX_HEADER_BYTES, Header, IncompleteFileError, TensorEntry, parse_header
from llamalab.files.identify import check_magic
from llamalab.files.metadata import Metadata
from llamalab.files.reader import part_names, type_name
from llamalab.files.tensor import Tensor
from llamalab.rope.from_gguf import FACTOR_TENSORS
from llamalab.sources import hub
from llamalab.sources.addresses import Address
from llamalab.sources.hf_json import MAX_BYTES, decode_text, parse_json

FIRST_REQUEST_BYTES = 2**20


def read_config(address: Address) -> Metadata:
    file = address.file if address.file.endswith(".json") else f"{address.file}/config.json".lstrip("/")
    config = address._replace(file=file)
    try:
        config = hub.pinned(config)
        size = min(hub.size_of(config) or MAX_BYTES, MAX_BYTES)
    except hub.MissingFileError as error:
        raise error if address.file else hub.no_checkpoint(address, error) from None
    return parse_json(decode_text(hub.read_range(config, 0, size), str(config)), str(config))


def read_gguf(address: Address) -> tuple[Metadata, dict[str, TensorEntry], dict[str, Tensor]]:
    """The keys, every tensor's entry, and the few bytes of any RoPE tensors."""
    address = hub.pinned(address)
    parts = [address._replace(file=name) for name in part_names(address.file)]
    headers = [_read_header(part) for part in parts]
    tensors = {}
    for part, header in zip(parts, headers, strict=True):
        for name in header.tensors.keys() & FACTOR_TENSORS:
            entry = header.tensors[name]
            if type_name(entry) != "F32" or len(entry.shape) != 1 or not 0 < entry.shape[0] < 2**16:
                raise LlamalabError(f"{name} in {part} should be a short F32 vector.")
            start, nbytes = header.data_start + entry.offset, 4 * entry.shape[0]
            data = np.frombuffer(hub.read_range(part, start, start + nbytes), np.uint8)
            if len(data) < nbytes:
                raise IncompleteFileError(f"{part} is incomplete: it ends inside {name}.")
            tensors[name] = Tensor(name, entry.shape, "F32", start, data, header.byte_order == ">")
    entries = {name: entry for header in headers for name, entry in header.tensors.items()}
    return Metadata(headers[0].metadata, str(address)), entries, tensors


def _read_header(address: Address) -> Header:
    """Nothing says how long a header is, so ask for more until it parses."""
    size, data = min(hub.size_of(address), MAX_HEADER_BYTES), b""
    while True:
        wanted = min(max(4 * len(data), FIRST_REQUEST_BYTES), size)
        data += hub.read_range(address, len(data), wanted) if wanted else b""
        check_magic(data[:64], str(address))
        try:
            return parse_header(data, str(address))
        except IncompleteFileError:
            if wanted == size or len(data) < wanted:
                raise
