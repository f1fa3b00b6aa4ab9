"""Record a release's lessons.

Their code must go on running until the next release, and replaces the code of the one before. Their hashes
are kept for good, so that `llamalab lab` knows an unchanged copy from any release.

python -m tools.record_release 0.2.0 notebooks
"""

import json
import re
import sys
from pathlib import Path

import nbformat

from llamalab.cli import lab

LAST_RELEASE = Path(__file__).parents[1] / "tests" / "data" / "last-release.json"


def sources(path, kind):
    return [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == kind]


def names_to_type(path):
    """Dotted names such as `llamalab.model.forward.forward`, which the prose tells learners to type."""
    prose = "\n".join(sources(path, "markdown"))
    return sorted(set(re.findall(r"(?<!from )(?<!import )(?<![\w./])llamalab(?:\.\w+)+", prose)))


def write(path, content):
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8", newline="\n")


def main(version, folder):
    paths = sorted(Path(folder).glob("*.ipynb"))
    if not paths:
        sys.exit(f"There are no lessons in {folder}.")
    releases = json.loads(lab.RELEASES.read_bytes())
    if version in releases:
        sys.exit(f"{version} is recorded already. A new release needs a new __version__.")
    lessons = {path.stem: {"names": names_to_type(path), "code": sources(path, "code")} for path in paths}
    hashes = {path.name: lab.sha256(path) for path in paths}
    write(lab.RELEASES, releases | {version: hashes})
    write(LAST_RELEASE, lessons)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
