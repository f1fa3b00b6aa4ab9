"""Arguments that several commands share."""

import argparse


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a GGUF file, a folder of safetensors, hf://owner/repo or hf://owner/repo/file.gguf "
        "(default: SmolLM2-135M-Instruct, downloaded once)",
    )
