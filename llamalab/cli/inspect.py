"""List the metadata and the tensors of a GGUF file."""

import argparse

from llamalab._display import printable, size_text, text_table
from llamalab.cli.options import add_model
from llamalab.files.reader import metadata_rows, open_gguf, summary
from llamalab.sources.locating import gguf_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)


def execute(arguments: argparse.Namespace) -> None:
    file = open_gguf(gguf_path(arguments.model))
    print(printable(summary(file)))
    print(f"GGUF version {file.version}, {'big' if file.big_endian else 'little'}-endian")
    if file.metadata:
        print(f"\n{text_table([('key', 'value'), *metadata_rows(file)])}")
    if file.tensors:
        rows = [(t.name[:120], t.shape, t.type, size_text(t.nbytes), t.offset) for t in file.tensors.values()]
        print(f"\n{text_table([('tensor', 'shape', 'type', 'size', 'offset'), *rows])}")
