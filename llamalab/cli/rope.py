"""Compare the RoPE of models, as a table, a picture, a page or CSV. No weights are read."""

import argparse
import csv
import io
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from llamalab._display import csv_text, printable, text_table
from llamalab._errors import LlamalabError, as_path
from llamalab.files.disk import atomic
from llamalab.sizing.presets import ROPES

if TYPE_CHECKING:
    from llamalab.plots.rope_curves import Curve

FORMATS = (".png", ".svg", ".pdf", ".html", ".csv")
COLUMNS = "model head_size rotated_size theta magnitude pair divisor frequency wavelength layer_type"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="*",
        metavar="MODEL",
        help="a GGUF file, a config.json, a folder, an hf:// address or a preset "
        f"(default: all the presets, which are {', '.join(ROPES)})",
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="write a .png, .svg, .pdf, .html or .csv file; - prints the CSV",
    )
    parser.add_argument(
        "--show",
        choices=("wavelength", "frequency", "divisor"),
        default="wavelength",
        help="what the picture shows (default: %(default)s)",
    )
    parser.add_argument(
        "--context",
        type=int,
        help="tokens in use, which LongRoPE and dynamic NTK depend on (default: each model's longest)",
    )
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")


def execute(arguments: argparse.Namespace) -> None:
    # Imported here, so that the other commands start without matplotlib.
    from llamalab.plots.rope import overlay
    from llamalab.plots.rope_curves import curves_of

    target = None if arguments.output in (None, "-") else as_path(arguments.output)
    if target and target.suffix.lower() not in FORMATS:
        raise LlamalabError(
            f"The name of the output must end in one of {', '.join(FORMATS)}, and {target} does not."
        )
    if target and os.path.isdir(target):
        raise LlamalabError(f"{target} is a folder. Name a file to write.")
    if target and os.path.exists(target) and not arguments.force:
        raise LlamalabError(f"{target} exists. Choose another name, or replace it with --force.")
    curves = curves_of(arguments.models or [ROPES], arguments.context)
    if arguments.output == "-":
        print(_as_csv(curves), end="")
        return
    if target and target.suffix.lower() == ".html":
        from llamalab.widgets.rope_scaling import RopeModels

        RopeModels(curves, arguments.show).save(target)
    elif target:
        with atomic(target) as partial:
            if target.suffix.lower() == ".csv":
                partial.write_text(_as_csv(curves), encoding="utf-8")
            else:
                overlay(curves, arguments.show).savefig(partial, format=target.suffix[1:].lower(), dpi=200)
    print(_as_table(curves))
    if target:
        print(printable(f"Wrote {target}."))


def _as_table(curves: Sequence["Curve"]) -> str:
    from llamalab.plots.rope_curves import amount, scheme_text

    rows: list[Sequence[object]] = [
        ("model", "head", "pairs", "theta", "context", "scaling", "wavelengths (tokens)", "layers")
    ]
    for curve in curves:
        settings, lengths = curve.settings, curve.wavelength[curve.turns]
        context = f"{settings.trained_context:,}" if settings.trained_context else "not stated"
        span = f"{amount(lengths.min())} to {amount(lengths.max())}" if len(lengths) else "none"
        rows.append(
            (
                curve.name,
                settings.head_size,
                len(curve.turns),
                amount(settings.theta),
                context,
                scheme_text(settings),
                span,
                curve.layer_type,
            )
        )
    return text_table(rows if any(curve.layer_type for curve in curves) else [row[:-1] for row in rows])


def _as_csv(curves: Sequence["Curve"]) -> str:
    """One row for each pair of each RoPE, so that heads of any size share the columns."""
    stream = io.StringIO()
    print(*COLUMNS.split(), sep=",", file=stream)
    writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for curve in curves:
        settings, name = curve.settings, csv_text(curve.name)
        shared = name, settings.head_size, settings.rotated_size, settings.theta, settings.scaling.magnitude
        columns = (values.tolist() for values in (curve.divisor, curve.frequency, curve.wavelength))
        kind = csv_text(settings.layer_type)
        writer.writerows((*shared, pair, *row, kind) for pair, row in enumerate(zip(*columns, strict=True)))
    return stream.getvalue()
