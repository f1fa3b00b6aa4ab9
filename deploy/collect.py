"""Copy one notebook from each learner in learners.txt into a new folder, for `llamalab grade`.

Run it as root. Each file is read with its learner's own rights, so a link cannot hand in someone else's work.
The new folder belongs to whoever owns the folder that it is made in, and nobody else can open it.
"""

import argparse
import os
import pwd
import subprocess
import sys
from pathlib import Path

ROLL = Path(__file__).resolve().with_name("learners.txt")
LARGEST = 250_000_000  # bytes, which is as much as `llamalab grade` takes
PATIENCE_SECONDS = 30


class NotCollected(Exception):
    pass


def read_as(learner: str, name: Path) -> bytes:
    try:
        account = pwd.getpwnam(learner)
        reading = subprocess.run(
            ["head", "-c", str(LARGEST + 1), Path(account.pw_dir, name)],
            user=account.pw_uid,
            group=account.pw_gid,
            extra_groups=[],
            env={"PATH": os.defpath},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PATIENCE_SECONDS,
            start_new_session=True,  # so that a link to /dev/tty does not reach this terminal
        )
    except KeyError:
        raise NotCollected("There is no such account") from None
    except subprocess.TimeoutExpired:
        raise NotCollected(f"It could not be read in {PATIENCE_SECONDS} s") from None
    if reading.returncode:
        raise NotCollected(reading.stderr.decode(errors="replace").strip().rpartition(": ")[2])
    if len(reading.stdout) > LARGEST:
        raise NotCollected(f"It is larger than {LARGEST // 10**6} MB")
    return reading.stdout


def collect(name: Path, folder: Path) -> None:
    learners = dict.fromkeys(ROLL.read_text(encoding="utf-8-sig").split())
    owner = folder.absolute().parent.stat()
    os.umask(0o077)
    folder.mkdir()
    for learner in learners:
        (folder / learner).mkdir()  # even if it stays empty, so that the learner gets a row
        try:
            (folder / learner / name.name).write_bytes(read_as(learner, name))
            print(f"{learner}: collected")
        except NotCollected as cause:
            print(f"{learner}: not collected. {cause}.")
    for path in (*folder.rglob("*"), folder):
        os.chown(path, owner.st_uid, owner.st_gid)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook", type=Path, help="its path within each home folder, such as week1.ipynb")
    parser.add_argument("folder", type=Path, help="where to put the copies. It must not exist yet")
    arguments = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("run this as root, since it reads from every learner's home folder")
    if arguments.notebook.is_absolute():
        parser.error("give the notebook's path within a home folder, such as week1.ipynb")
    try:
        collect(arguments.notebook, arguments.folder)
    except FileExistsError:
        sys.exit(f"{arguments.folder} exists already. Name a new folder, so that no earlier copy is lost.")
    except OSError as error:
        sys.exit(f"Cannot collect: {error}")


if __name__ == "__main__":
    main()
