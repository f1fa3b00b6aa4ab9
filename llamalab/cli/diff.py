"""Sum up how two models differ, and tell quantisation noise from a fault in the second."""

import argparse
import textwrap
from collections import Counter
from collections.abc import Sequence

from llamalab._display import printable, progress, size_text, text_table
from llamalab._errors import LlamalabError
from llamalab.files.folding import fold
from llamalab.files.reader import GGUFFile, bits_per_weight, open_gguf
from llamalab.measure.diagnosis import diagnose
from llamalab.measure.differences import changed_keys, movement, types_by_group
from llamalab.measure.findings import Finding
from llamalab.sources.locating import gguf_path

MOST_ROWS = 6  # in each part, so that all of them fit on one screen
WIDTH = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "a",
        metavar="A",
        help="the model that you trust: a checkpoint's folder, a GGUF file or an hf:// address",
    )
    parser.add_argument("b", metavar="B", help="the one to check against it, likewise")
    parser.add_argument("--all", action="store_true", help=f"do not stop after {MOST_ROWS} rows of a kind")


def execute(arguments: argparse.Namespace) -> None:
    a, b = (open_gguf(gguf_path(source)) for source in (arguments.a, arguments.b))

    def show(header: Sequence[str], rows: Sequence[Sequence[object]], most: int = MOST_ROWS) -> None:
        shown = rows if arguments.all else rows[:most]
        if rows:
            print(f"\n{text_table([header, *shown])}")
        if hidden := len(rows) - len(shown):
            print(f"and {hidden} more, which --all shows")

    print(text_table([("A", arguments.a, *_totals(a)), ("B", arguments.b, *_totals(b))]))
    keys = sorted(changed_keys(a, b), key=lambda row: row[0].startswith(("general.", "quantize.", "split.")))
    show(("key", "A", "B"), [(key[:60], *values) for key, *values in keys])
    if not keys:
        print(f"\nAll {len(a.metadata)} keys are the same.")
    show(("types", "A", "B"), _type_rows(a, b))
    show(("tensor", "A", "B", "blocks"), _unmatched_rows(a, b), MOST_ROWS // 2)

    pairs = [(t, b.tensors[name]) for name, t in a.tensors.items() if _shape(a, name) == _shape(b, name)]
    moved, unread = [], []
    with progress(desc="Comparing", total=sum(t.nbytes for t, _ in pairs), unit="B", delay=2) as bar:
        for old, new in pairs:
            try:
                moved.append((movement(old, new), old, new))
            except LlamalabError as error:
                unread.append(error)
            bar.update(old.nbytes)
    same = sum(not change.largest for change, *_ in moved)
    rows = [
        (old.name[:60], old.type, new.type, f"{100 * change.relative:.3g}%", f"{change.largest:.3g}")
        for change, old, new in sorted(moved, key=lambda item: -item[0].relative)
        if change.largest
    ]
    show(("moved most", "A", "B", "|B - A| / |A|", "largest change"), rows)
    if pairs:
        print(f"\n{same} of the {len(pairs)} tensors with the same name and shape have the same values.")
    if unread:
        print(printable(f"{len(unread)} could not be compared. {unread[0]}"))
    _print_findings(diagnose(a, b, {old.name: change for change, old, _ in moved}))


def _print_findings(findings: list[Finding]) -> None:
    if not findings:
        return
    print()
    for subject, verdict, text in findings:
        label = f"{subject:15}{verdict:9}"
        print(textwrap.fill(printable(text), WIDTH, initial_indent=label, subsequent_indent=" " * len(label)))
    if faults := [finding.subject for finding in findings if finding.verdict == "FAULT"]:
        print(f"\nB is not faithful to A in: {', '.join(faults)}.")
    elif any(finding.verdict == "skipped" for finding in findings):
        print("\nNo fault was found in what could be compared.")
    else:
        print("\nNo fault was found.")


def _totals(file: GGUFFile) -> list[str]:
    tensors, bits = file.tensors.values(), bits_per_weight(file)
    parameters, size = (
        f"{sum(t.size for t in tensors):,} parameters",
        size_text(sum(t.nbytes for t in tensors)),
    )
    return [parameters, size, f"{bits:.2f} bits per weight" if bits else ""]


def _type_rows(a: GGUFFile, b: GGUFFile) -> list[tuple[str, ...]]:
    def counted(types: Counter[str]) -> str:
        return ", ".join(f"{count} {kind}" for kind, count in types.most_common()) or "(absent)"

    ours, theirs = types_by_group(a), types_by_group(b)
    return [
        (group, *(counted(side.get(group, Counter())) for side in (ours, theirs))) for group in ours | theirs
    ]


def _shape(file: GGUFFile, name: str) -> str:
    return str(file.tensors[name].shape) if name in file.tensors else "(absent)"


def _unmatched_rows(a: GGUFFile, b: GGUFFile) -> list[tuple[str, ...]]:
    """The tensors that only one file has, or that have another shape in each."""
    shapes = ((name, (_shape(a, name), _shape(b, name))) for name in a.tensors | b.tensors)
    return [(name[:60], one, other, blocks) for (name, blocks), (one, other) in fold(shapes) if one != other]
