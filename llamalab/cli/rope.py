"""Compare the RoPE of models, as a table, a picture, a page or CSV. No weights are read."""

import argparse
import csv
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

from llamalab._display import csv_text, printable, text_table
from llamalab.cli.options import PICTURES, output_path
from llamalab.files.disk import atomic
from llamalab.rope.sections import sections_text
from llamalab.sizing.presets import ROPES

if TYPE_CHECKING:
    from llamalab.plots.rope_curves import Curve

FORMATS = (*PICTURES, ".html", ".csv")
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

    is_file = arguments.output not in (None, "-")
    target = output_path(arguments.output, FORMATS, arguments.force) if is_file else None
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
        (
            "model",
            "head",
            "pairs",
            "theta",
            "context",
            "scaling",
            "wavelengths (tokens)",
            "layers",
            "M-RoPE pairs",
        )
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
                sections_text(settings.sections) if settings.sections else "",
            )
        )
    filled = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return text_table(list(zip(*filled, strict=True)))


def _as_csv(curves: Sequence["Curve"]) -> str:
    """One row for each pair of each RoPE, so that heads of any size share the columns."""
    stream = io.StringIO()
    has_sections = any(curve.settings.sections for curve in curves)
    print(*COLUMNS.split(), *(["axis"] if has_sections else []), sep=",", file=stream)
    writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for curve in curves:
        settings, name = curve.settings, csv_text(curve.name)
        shared = name, settings.head_size, settings.rotated_size, settings.theta, settings.scaling.magnitude
        columns = (values.tolist() for values in (curve.divisor, curve.frequency, curve.wavelength))
        kind = csv_text(settings.layer_type)
        for pair, row in enumerate(zip(*columns, strict=True)):
            axis = settings.sections[pair] if settings.sections else ""
            writer.writerow([*shared, pair, *row, kind] + ([axis] if has_sections else []))
    return stream.getvalue()
