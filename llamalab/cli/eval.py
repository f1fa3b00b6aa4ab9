"""Score models on a text: size, perplexity, and how far each is from the first."""

import argparse
import json
from typing import Any

from llamalab import backends
from llamalab._display import json_ready, size_text, text_table
from llamalab._errors import LlamalabError, as_path
from llamalab.cli.options import add_model, token_count
from llamalab.files.reader import bits_per_weight
from llamalab.measure.quality import DEFAULT_WINDOW, Score, score, window_length
from llamalab.model.families import read_config
from llamalab.model.model import Model
from llamalab.sources.hf_json import read_text
from llamalab.sources.loading import load, load_tokenizer
from llamalab.sources.opening import as_file
from llamalab.text.prompts import text_ids


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("others", nargs="*", metavar="OTHER", help="models with the same vocabulary")
    parser.add_argument("--text", required=True, metavar="FILE", help="the text to score")
    parser.add_argument(
        "--context",
        metavar="TOKENS",
        help=f"the tokens in each window, such as 2048 or 16k (default: {DEFAULT_WINDOW}, or the model's "
        "trained length if that is less)",
    )
    parser.add_argument("--backend", choices=backends.NAMES, default="auto")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def execute(arguments: argparse.Namespace) -> None:
    context = DEFAULT_WINDOW if arguments.context is None else token_count(arguments.context, least=2)
    if not (text := read_text(as_path(arguments.text))).strip():
        raise LlamalabError(f"{arguments.text} holds no text to score.")
    sources = [arguments.model, *arguments.others]
    # The text is measured before the models are loaded, so that they make room for no more than it needs.
    files = [as_file(source) for source in sources]
    ids = text_ids(load_tokenizer(files[0].path), text)
    context = window_length([read_config(file) for file in files], len(ids), context)
    models = [load(file.path, backend=arguments.backend, context=context) for file in files]
    names = [source or model.file.path.name for source, model in zip(sources, models, strict=True)]
    scores = score(models, ids, context)
    tokens = scores[0].loss.count
    if arguments.json:
        report = {"text": arguments.text, "context": context, "tokens": tokens}
        print(
            json.dumps(json_ready(report | {"models": list(map(_record, names, models, scores))}), indent=2)
        )
        return
    header = ["model", "size", "bits/weight", "perplexity", "KL divergence", "same top token"]
    rows = [header, *map(_row, names, models, scores)]
    print(text_table(rows if arguments.others else [row[:4] for row in rows]))
    windows = "windows" if len(ids) > context else "one window"
    print(f"\n{tokens:,} tokens scored, in {windows} of {context:,}. ± is one standard error.")
    if arguments.others:
        print("KL divergence is from the first model, in nats for each token.")


def _size(model: Model) -> tuple[int, float | None]:
    """As stored, even if a rare format was expanded at load: the bytes, and the bits for each weight."""
    return sum(tensor.nbytes for tensor in model.file.tensors.values()), bits_per_weight(model.file)


def _row(name: str, model: Model, result: Score) -> list[str]:
    nbytes, bits = _size(model)
    compared = (
        [f"{result.kl.estimate:.3g}", f"{result.same_top.estimate:.1%}"] if result.kl.count else ["", ""]
    )
    return [name, size_text(nbytes), f"{bits:.2f}", f"{result.perplexity:.3f}", *compared]


def _record(name: str, model: Model, result: Score) -> dict[str, Any]:
    record = dict(zip(("model", "bytes", "bits_per_weight"), (name, *_size(model)), strict=True))
    estimates = {
        "perplexity": result.perplexity,
        "kl": result.kl.estimate,
        "same_top": result.same_top.estimate,
    }
    for key, (value, error) in estimates.items():
        is_known = key == "perplexity" or result.kl.count
        record |= {key: value if is_known else None, f"{key}_error": error if is_known else None}
    return record
