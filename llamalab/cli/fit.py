"""Will a model fit? Count its weights and cache in each format. No weights are downloaded."""

import argparse
import json

from llamalab._display import lacks_unit, typed_bytes
from llamalab._errors import LlamalabError, brief
from llamalab.cli.options import token_count
from llamalab.sizing.cache_sizes import ENGINES
from llamalab.sizing.fitting import Fit
from llamalab.sizing.presets import SHAPES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help=f"a GGUF file, a config.json, a folder, an hf:// address or a preset: {', '.join(SHAPES)}",
    )
    parser.add_argument(
        "--context", metavar="TOKENS", help="such as 8192, or 32k for 32,768 (default: the model's longest)"
    )
    parser.add_argument("--budget", metavar="SIZE", help="the memory to fit in, such as 8GB or 24GiB")
    parser.add_argument(
        "--engine", choices=ENGINES, default="llama.cpp", help="whose cache to count (default: %(default)s)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def execute(arguments: argparse.Namespace) -> None:
    context = None if arguments.context is None else token_count(arguments.context)
    budget = None if arguments.budget is None else _bytes(arguments.budget)
    fit = Fit(arguments.model, context, budget, arguments.engine)
    print(json.dumps(fit.as_dict(), indent=2) if arguments.json else fit)


def _bytes(text: str) -> int:
    nbytes = typed_bytes("--budget", text, "--budget 8GB")
    if lacks_unit(text, nbytes):
        raise LlamalabError(f"The budget {brief(text)} needs a unit, as in --budget {nbytes:g}GB.")
    return round(nbytes)
