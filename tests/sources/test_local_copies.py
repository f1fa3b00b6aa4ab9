"""A checkpoint folder that is loaded has one converted copy in the model folder, which is never stale."""

import errno
import hashlib
import os
import shutil
from pathlib import Path

import pytest

import llamalab
from llamalab.sources.checkpoint import Checkpoint
from tests.support import DATA, distance, expected, refused

IDS, LOGITS = expected("llama3-scaled")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("llamalab.sources.local_copies.SECONDS_TO_SETTLE", 0)
    return shutil.copytree(DATA / "safetensors/llama3-scaled", tmp_path / "checkpoint")


def load(folder):
    return llamalab.load(folder, backend="numpy")


def copies(home):
    return list(home.rglob("*.gguf"))


def zero_some_weights(folder):
    """The file keeps its size and its date."""
    path = folder / "model.safetensors"
    before = path.stat()
    with path.open("r+b") as stream:
        stream.seek(-128, os.SEEK_END)
        stream.write(bytes(64))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def make_read_only(home, monkeypatch):
    """File modes do not stop root, so creating a file or a folder in `home` is made to fail."""

    def guarded(function):
        def call(path, *arguments, **options):
            if home in Path(path).parents and not os.path.exists(path):
                raise OSError(errno.EROFS, "Read-only file system")
            return function(path, *arguments, **options)

        return call

    for name in ("open", "mkdir"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))


def as_earlier_releases_stored_it(home, folder, release="0.2.0"):
    files = sorted(path for path in folder.resolve().iterdir())
    state = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    copy = home / "converted" / f"checkpoint-{hashlib.sha256(repr(state).encode()).hexdigest()[:12]}.gguf"
    copy.parent.mkdir(parents=True)
    return shutil.copy(DATA / "stored" / release / "models/tests/llama3-scaled.gguf", copy)


def test_touching_a_folder_does_not_convert_it_again(home, folder):
    made = set()
    for day in range(4):
        os.utime(folder / "model.safetensors", (day * 86_400, day * 86_400))
        path = load(folder).file.path
        made.add((path, path.stat().st_mtime_ns))
    assert len(made) == len(copies(home)) == 1


def test_new_weights_of_the_same_size_and_date_replace_the_copy(home, folder):
    old = load(folder)
    zero_some_weights(folder)
    new = load(folder)
    assert distance(new.logits(IDS), LOGITS) > 0.1 and distance(old.logits(IDS), LOGITS) < 1e-4
    assert copies(home) == [new.file.path] or os.name == "nt"  # Windows cannot delete a file that is in use


def test_folders_of_one_name_each_keep_their_copy(home, folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other/checkpoint")
    zero_some_weights(other)
    paths = [load(source).file.path for source in (folder, other, folder)]
    assert sorted(copies(home)) == sorted(paths[:2]) and paths[0] == paths[2]


@pytest.mark.skipif(os.name == "nt", reason="Windows does not say when a file last changed")
def test_an_unchanged_folder_is_not_read_again(home, folder, monkeypatch):
    load(folder)
    monkeypatch.setattr(hashlib, "file_digest", pytest.fail)
    assert distance(load(folder).logits(IDS), LOGITS) < 1e-4


def test_a_folder_that_changes_while_it_is_converted_leaves_no_copy(home, folder, monkeypatch):
    contents = Checkpoint.contents
    monkeypatch.setattr(Checkpoint, "contents", lambda self: zero_some_weights(folder) or contents(self))
    with refused("changed while it was being converted"):
        load(folder)
    assert not copies(home)


def test_a_read_only_model_folder_serves_a_checkpoint_that_has_moved(home, folder, tmp_path, monkeypatch):
    copy = load(folder).file.path
    moved = shutil.copytree(folder, tmp_path / "elsewhere/checkpoint")
    make_read_only(home, monkeypatch)
    assert load(moved).file.path == copy
    zero_some_weights(moved)
    with refused("Cannot write in"):
        load(moved)


def test_an_earlier_releases_copy_is_replaced(home, folder):
    earlier = as_earlier_releases_stored_it(home, folder)
    assert [load(folder).file.path] == copies(home) != [earlier]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_an_earlier_releases_copy_opens_in_a_read_only_folder_unless_stale(
    home, folder, monkeypatch, release
):
    earlier = as_earlier_releases_stored_it(home, folder, release)
    make_read_only(home, monkeypatch)
    model = load(folder)
    assert model.file.path == earlier and distance(model.logits(IDS), LOGITS) < 1e-4
    zero_some_weights(folder)
    with refused("Cannot write in"):
        load(folder)


@pytest.mark.parametrize("stored", sorted((DATA / "stored").iterdir()), ids=lambda stored: stored.name)
def test_each_releases_model_folder_opens_when_it_is_read_only(home, monkeypatch, stored):
    shutil.copytree(stored, home)
    make_read_only(home, monkeypatch)
    sources = ["hf://tests/llama3-scaled"]
    if (stored / "converted").exists():
        sources.append(DATA / "safetensors/llama3-scaled")
    for source in sources:
        assert distance(load(source).logits(IDS), LOGITS) < 1e-4
