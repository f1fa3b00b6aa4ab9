"""The engine that lessons 14 to 18 build: one text in every lesson, and a program that the learner keeps."""

import ast
import json
import linecache
import runpy
import sys
import tracemalloc
from pathlib import Path

import nbformat
import numpy as np
import pytest

from llamalab import exercises
from llamalab.course.lessons import engine
from llamalab.course.lessons.engine_parts import REMEMBER
from llamalab.course.simulations import window_mask
from tests.support import DEFAULT, distance, expected, python, refused, tiny, tiny_path
from tools.run_lessons import NOTEBOOKS

PARTS = [name for names in engine.PARTS.values() for name in names]


def engine_cells(path):
    return [cell.source for cell in nbformat.read(path, 4).cells if "engine" in cell.metadata.get("tags", [])]


def test_each_later_lesson_shows_the_whole_plain_engine_and_adds_what_the_program_has():
    plain, added = list(engine.cells("plain").values()), []
    lessons = {path.name[:2]: engine_cells(path) for path in sorted(NOTEBOOKS.glob("*.ipynb"))}
    later = {number: cells for number, cells in lessons.items() if cells and number > "14"}
    assert later.keys() >= {"15", "16", "17", "18"}
    for number, cells in later.items():
        assert cells[: len(plain)] == plain, number
        added += cells[len(plain) :] if number in engine.PARTS else []
    assert added == list(engine.cells("supplied").values())


def test_what_lesson_14_supplies_is_in_the_plain_engine():
    cells = engine_cells(NOTEBOOKS / "14-your-own-engine.ipynb")
    assert [cell for cell in cells if cell not in engine.text("plain")] == [
        "my = SimpleNamespace(head_size=head_size, norm=norm, swiglu=swiglu, turn=turn)\nmy.attend = attend"
    ]


@pytest.mark.parametrize("lesson", engine.PARTS)
def test_each_lesson_keeps_its_parts(lesson):
    (path,) = NOTEBOOKS.glob(f"{lesson}-*.ipynb")
    lines = [line for cell in nbformat.read(path, 4).cells for line in cell.source.splitlines()]
    calls = [ast.parse(line).body[0].value for line in lines if line.startswith("exercises.keep(")]
    assert sorted(name.id for call in calls for name in call.args) == sorted(engine.PARTS[lesson])


@pytest.mark.parametrize("name", engine.PARTS["14"])
def test_the_plain_engines_functions_pass_lesson_14s_checks(name):
    cells = engine.cells("plain")
    scope = notebook("\n".join(cells[title] for title in ("cache", "block", "model", "loop")))
    assert exercises.check(name, scope[name])


@pytest.mark.parametrize("count", [1, 2])
def test_a_full_cache_is_an_error_in_the_starter_the_solution_and_the_plain_engine(count):
    for source in (REMEMBER.starter, repr(exercises.solution("remember")), engine.cells("plain")["cache"]):
        stored = np.ones((4, 2, 3))
        with pytest.raises(ValueError, match="Give it 5 slots"):
            notebook(source)["remember"](stored, np.zeros((count, 2, 3)), 5 - count)
        assert stored.all()


def notebook(source):
    """What a notebook has after running this cell, whose source Python can find, as in Jupyter."""
    name, scope = f"<cell {hash(source)}>", {"np": np, "__name__": "__main__"}
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), scope)
    return scope


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def on_a_tiny_model():
    """The names in a newly written engine.py."""
    program = exercises.write_engine()
    text = program.read_text(encoding="utf-8")
    default = 'llamalab.load(backend="numpy").file.path'
    assert default in text
    Path("tiny.py").write_text(text.replace(default, repr(str(tiny_path("mistral")))), encoding="utf-8")
    return runpy.run_path("tiny.py")


def run_main(names, monkeypatch, capsys, *arguments):
    """The replies' ids, and the names of the program's functions that ran."""
    monkeypatch.setattr(sys, "argv", ["engine.py", "--ids", *arguments])
    monkeypatch.setattr(names["tokenizer"], "encode_chat", lambda chat: json.loads(chat[0]["content"]))
    capsys.readouterr()
    called = set()
    sys.setprofile(lambda frame, event, _: called.add(frame.f_code.co_name))
    try:
        names["main"]()
    finally:
        sys.setprofile(None)
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()], called


def test_the_rolling_quantised_tiled_engine_has_transformers_logits_and_forgets_rejected_guesses():
    ids, logits = expected("mistral")
    step, ids = on_a_tiny_model()["rolling_engine"](slots=len(ids) + 3, sinks=2, bits=8), ids.tolist()
    first = step([*ids[:-2], 5, 6, 7], 0)[:-3]
    assert 1e-5 < distance(np.concatenate([first, step(ids[-2:], len(ids) - 2)]), logits) < 0.05


def test_a_full_rolling_cache_gives_the_references_logits_under_the_same_mask():
    names, ids, model = on_a_tiny_model(), list(range(1, 21)), tiny("mistral")
    parts = names["copy"](names["my"])
    parts.remember = names["partial"](parts.remember_rolling, my=parts)
    parts.attend = names["partial"](names["attend_in_tiles"], tile=2)
    cache = [(names["Store"](6, 2), names["Store"](6, 2)) for _ in range(names["blocks"])]
    step = names["new_engine"](parts, cache)
    rows = np.concatenate([step([token], position) for position, token in enumerate(ids)])
    hide = {"blk.*.attn_scores": lambda s: np.where(window_mask(*s.shape[1:], 4, 2), s, -np.inf)}
    assert distance(rows, model.with_edits(hide).logits(ids)) < 1e-4
    assert distance(rows, model.logits(ids)) > 1e-2


def test_a_long_second_message_is_read_in_little_memory():
    names, random = on_a_tiny_model(), np.random.default_rng(0)
    q = random.standard_normal((1000, 1, names["head_size"]), np.float32)
    keys, values = random.standard_normal((2, 1003, 1, names["head_size"]), np.float32)
    tracemalloc.start()
    tiled = names["attend_in_tiles"](q, keys, values, tile=64)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1_000_000  # the scores alone would take 4 MB
    assert distance(tiled, names["attend"](q, keys, values)) < 1e-5


def test_the_program_runs_every_kept_part_and_writes_the_references_replies(monkeypatch, capsys):
    scope = notebook("\n\n".join(repr(exercises.solution(name)) for name in PARTS))
    exercises.keep(*(scope[name] for name in PARTS))
    names = on_a_tiny_model()
    text = Path("engine.py").read_text(encoding="utf-8")
    assert text.count("# Yours, from lesson") == len(PARTS) and "# The course's" not in text

    prompts = [[*range(1, 20), *ending] for ending in ([30], [31, 32], [*range(40, 110)], [33], [4, 5])]
    right = [tiny("mistral").generate(ids, temperature=0, max_tokens=6).ids for ids in prompts]
    questions = ["--max-tokens=6", *map(str, prompts)]
    plain, used = run_main(names, monkeypatch, capsys, "--plain", *questions)
    served, used_by_many = run_main(names, monkeypatch, capsys, "--max-seqs=2", *questions)
    assert plain == served == right
    assert used_by_many >= {*engine.PARTS["16"], *engine.PARTS["17"]}

    (reply,), used_by_one = run_main(names, monkeypatch, capsys, "--max-tokens=6", str(prompts[4]))
    assert reply == right[4]
    assert used_by_one >= {*engine.PARTS["15"], *engine.PARTS["16"], "lookup", "speculate"}
    options = ["--slots=9", "--temperature=1", "--max-tokens=20"]
    _, used_to_sample = run_main(names, monkeypatch, capsys, *options, str(prompts[4]))
    assert used | used_by_many | used_by_one | used_to_sample >= set(PARTS)


@pytest.mark.slow
def test_the_program_gives_transformers_reply_from_a_terminal(default_model, tmp_path):
    program, case = exercises.write_engine(), DEFAULT["greedy"][2]
    assert program.read_text(encoding="utf-8").count("# The course's") == len(PARTS)
    question = case["prompt"][0]["content"]
    for count in (1, 2):
        result = python(program, "--ids", "--max-tokens=8", *[question] * count, cwd=tmp_path)
        assert result.stdout.splitlines() == [str(case["reply_ids"][:8])] * count, result.stderr


HELPED = """
import math as maths
from functools import reduce
LEAST = 0
too_many = lambda *counts: reduce(lambda a, b: a + b, counts)

def softmax(cache, incoming, slots, least=LEAST):
    return max(least, maths.floor(too_many(len(cache), incoming, -slots)))

def evict(cache, incoming, slots, sinks):
    if excess := softmax(cache, incoming, slots):
        cache.remove(sinks, sinks + excess)
"""


def test_an_answer_brings_its_helpers_and_they_replace_nothing_of_the_engines(capsys):
    exercises.keep(notebook(HELPED)["evict"])
    names = on_a_tiny_model()
    assert "evict: kept" in capsys.readouterr().out
    assert "maths" in Path("engine.py").read_text(encoding="utf-8")
    assert exercises.check("evict", names["my"].evict)
    assert names["softmax"](np.zeros(2)).tolist() == [0.5, 0.5]


def test_a_later_answer_that_fails_or_cannot_be_saved_leaves_the_earlier_one(capsys):
    exercises.keep(notebook(HELPED)["evict"])
    before = Path("engine-parts.json").read_bytes()
    exercises.keep(notebook(HELPED.replace("LEAST = 0", "LEAST = 1"))["evict"])
    exercises.keep(
        notebook(HELPED.replace("LEAST = 0", "LEAST = np.int64(0) * np.ones((), int)[()]"))["evict"]
    )
    _, failing, unsaved = capsys.readouterr().out.splitlines()
    assert "does not pass yet. Your earlier answer is still kept" in failing
    assert "it uses `LEAST`" in unsaved
    assert Path("engine-parts.json").read_bytes() == before


def test_an_edited_file_is_never_replaced():
    first = exercises.write_engine()
    first.write_bytes(b"\xef\xbb\xbf" + first.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    assert exercises.write_engine() == first == Path("engine.py")
    edited = first.read_bytes().replace(b"default=256", b"default=512")
    first.write_bytes(edited)
    Path("engine-2.py").write_bytes(b"\xff my own")
    assert exercises.write_engine() == exercises.write_engine() == Path("engine-3.py")
    assert (first.read_bytes(), Path("engine-2.py").read_bytes()) == (edited, b"\xff my own")


def test_a_damaged_record_and_a_stranger_are_refused_and_nothing_is_lost():
    with refused("no part of the engine"):
        exercises.keep(window_mask)
    Path("engine-parts.json").write_text("{")
    with refused("Cannot read .*engine-parts.json"):
        exercises.keep(notebook(HELPED)["evict"])
    assert Path("engine-parts.json").read_text() == "{"


def test_a_scoreboard_shows_text_as_text():
    board = exercises.scoreboard({"<b>": {"MB": 14.7456, "passes": 60}, "new": {"MB": 1234.5, "KL": 0.00012}})
    assert [line.split() for line in repr(board).splitlines()] == [
        ["MB", "passes", "KL"], ["<b>", "14.7", "60"], ["new", "1,234", "0.0001"],
    ]  # fmt: skip
    assert "&lt;b&gt;" in board._repr_html_() and "<b>" not in board._repr_html_()
