"""Write a checkpoint, or a GGUF file, as a GGUF file with the type and the keys that you choose."""

import argparse
import os

from llamalab._display import printable, size_text
from llamalab._errors import LlamalabError, as_path, brief
from llamalab.cli.options import add_adapter
from llamalab.files.disk import real_path
from llamalab.files.keys import Spelt
from llamalab.quantisation.recipes import FORMATS
from llamalab.sources.conversion import USUAL_DTYPE, convert
from llamalab.sources.hf_json import read_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a folder of safetensors, a GGUF file or an hf:// address"
    )
    parser.add_argument("target", metavar="TARGET", help="the GGUF file to write")
    add_adapter(parser, "to merge")
    parser.add_argument(
        "--dtype",
        type=str.lower,
        choices=FORMATS,
        help="default: f16; but with --set or --unset, a GGUF file's tensors are copied as they are",
    )
    parser.add_argument(
        "--calibration",
        metavar="FILE",
        help="a text to quantise against, like those the model will see",
    )
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="change or add a key; may be repeated"
    )
    parser.add_argument("--unset", action="append", default=[], metavar="KEY", help="remove a key; likewise")
    parser.add_argument("--force", action="store_true", help="replace TARGET if it exists")


def execute(arguments: argparse.Namespace) -> None:
    if os.path.isfile(real_path(as_path(arguments.target))) and not arguments.force:
        raise LlamalabError(f"{arguments.target} exists. Choose another name, or replace it with --force.")
    metadata: dict[str, Spelt | None] = dict.fromkeys(arguments.unset)
    for setting in arguments.set:
        key, equals, value = setting.partition("=")
        if not equals or not key.strip():
            raise LlamalabError(f"--set takes KEY=VALUE, such as general.name=Mine, not {brief(setting)}.")
        metadata[key.strip()] = Spelt(value)
    dtype = arguments.dtype or USUAL_DTYPE
    text = None if arguments.calibration is None else read_text(as_path(arguments.calibration))
    target = convert(
        arguments.source,
        arguments.target,
        dtype,
        metadata=metadata or None,
        calibration=text,
        adapter=arguments.adapter,
    )
    print(printable(f"Wrote {target}: {size_text(target.stat().st_size)}."))
