"""What a release offers stays: its public names, and the files that users made with it.

tests/data/public.txt lists the names. To add to it: python -m tests.test_promises
"""

import inspect
import re

import nbformat
import pytest

import llamalab
from llamalab import cli, exercises, measure, plots, rope, widgets
from llamalab.backends.operations import REPLACEABLE
from llamalab.exercises.checker.catalog import declared
from llamalab.plots.diagrams import diagram_names
from llamalab.sizing.presets import NAMES
from tests.support import DATA, ROOT, distance, expected, tiny

RECORD = DATA / "public.txt"
MODULES = (llamalab, rope, plots, widgets, measure, exercises, exercises.gpu)


def described(name, value):
    """The name, with the arguments and their defaults if it can be called."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return name
    signature = inspect.signature(
        value.__init__ if name.startswith("llamalab.widgets.") and inspect.isclass(value) else value
    )
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return f"{name}{inspect.Signature(parameters)}"


def members(value):
    """Its attributes with no underscore, without those that it inherits from other libraries."""
    foreign = [base for base in type(value).__mro__ if not base.__module__.startswith("llamalab")]
    for name in dir(value):
        if not name.startswith("_") and not any(name in vars(base) for base in foreign):
            yield name, getattr(value, name)


def objects():
    """One of each thing that a public function hands out."""
    model = tiny()
    trace, stream, block = model.trace([1]), model.stream([1]), model.weights.blocks[0]
    return {
        "model": model, "config": model.config, "weights": model.weights, "block": block,
        "linear": block.attn_q, "file": model.file, "tensor": model.weights.token_embd,
        "field": model.file.fields[0], "tokenizer": model.tokenizer, "cache": model.new_cache(),
        "stream": stream, "token": next(stream), "result": model.generate([1], max_tokens=1),
        "placement": model.placement(), "settings": llamalab.read_rope(model.file.path),
        "scaling": rope.NoScaling(), "memory_table": measure.memory_table(model),
        "shape": measure.SHAPES["llama-3.2-1b"], "comparison": measure.compare_traces(trace, trace),
        "model_comparison": measure.compare_models(model, model, [1, 2]),
        "verdict": exercises.check("softmax", abs), "patient": exercises.patient(model),
        "chat": widgets.Chat(model), "workbench": widgets.Workbench(model),
    }  # fmt: skip


def names():
    for module in MODULES:
        for name in module.__all__:
            yield described(f"{module.__name__}.{name}", getattr(module, name))
    for label, value in objects().items():
        for name, member in members(value):
            yield described(f"{label}.{name}", member)


def words():
    """What programs and lessons spell out in strings, or on the command line."""
    (commands,) = [action.choices for action in cli._parser()._actions if action.dest == "command"]
    for name, command in commands.items():
        flags = [
            flag for action in command._actions for flag in action.option_strings or [action.dest.upper()]
        ]
        yield f"llamalab {name} {' '.join(flags)}"
    yield from (described(f"exercise {exercise.name}", exercise.solution) for _, exercise in declared())
    yield from (f"trace {name}" for name in tiny("qwen3").trace([1]) if not re.match(r"blk\.[1-9]", name))
    listed = {"operation": REPLACEABLE, "fault": exercises.FAULTS, "preset": NAMES, "shape": measure.SHAPES}
    yield from (f"{kind} {name}" for kind, values in listed.items() for name in values)
    yield from (f"diagram {name}" for name in diagram_names())
    for name in sorted(set(re.findall(r'gpu\.source\("([\w.]+)"\)', lesson_text()))):
        yield f"kernel {name}" if exercises.gpu.source(name) else ""


def lesson_text():
    lessons = [nbformat.read(path, 4) for path in sorted(ROOT.glob("notebooks/*.ipynb"))]
    return "\n".join(cell.source for lesson in lessons for cell in lesson.cells)


def broken_promises(recorded, present):
    """The recorded lines that have lost a name, an argument, a default or a flag, or changed their order."""

    def is_within(old, new):
        old_parts, new_parts = (re.findall(r"[^(), ]+", line) for line in (old, new))
        remaining = iter(new_parts)  # each search goes on from where the last one ended
        return old_parts[0] == new_parts[0] and all(part in remaining for part in old_parts)

    return [old for old in recorded if old not in present and not any(is_within(old, new) for new in present)]


def test_a_line_may_gain_and_never_lose():
    recorded = ["f()", "g(a, b=1)", "llamalab run --seed"]
    assert broken_promises(recorded, ["f(*, x=0)", "g(a, b=1, c=2)", "llamalab run --top-k --seed"]) == []
    assert broken_promises(recorded, ["h(f)", "g(a, b=2)", "llamalab bench --seed"]) == recorded


def test_the_public_names_are_the_recorded_ones():
    recorded, present = set(RECORD.read_text(encoding="utf-8").splitlines()), {*names(), *words()}
    assert broken_promises(recorded, present) == [], (
        "a released line may gain optional arguments, and no more"
    )
    assert present == recorded, "make it private, or else document it and run python -m tests.test_promises"


def test_every_public_name_is_in_the_manual():
    pages = [(ROOT / f"docs/{page}.md").read_text(encoding="utf-8") for page in ("api", "course-api", "gpu")]
    in_backticks = set(re.findall(r"\w+", " ".join(re.findall(r"`+[^`]*`+", "".join(pages)))))
    assert {name.partition("(")[0].rpartition(".")[2] for name in names()} - in_backticks == set()


def test_the_lessons_use_only_public_names():
    """A learner's copy is never updated, so whatever it calls has to stay."""
    text, modules = lesson_text(), {module.__name__: module for module in MODULES}
    assert re.findall(r"\w+\._[a-z]\w*", text) == []
    assert set(re.findall(r"^(?:from|import) (llamalab\S*)", text, re.MULTILINE)) <= modules.keys()
    for name, module in modules.items():
        used = re.findall(rf"(?<![\w./\"]){name.rpartition('.')[2]}\.(\w+)\(", text)
        assert set(used) <= set(module.__all__)


@pytest.mark.parametrize("folder", sorted((DATA / "stored").iterdir()), ids=lambda folder: folder.name)
def test_a_model_folder_from_each_release_opens_with_no_network(folder, monkeypatch):
    monkeypatch.setenv("LLAMALAB_HOME", str(folder))
    monkeypatch.setattr("llamalab.sources.hub.pinned", pytest.fail)
    model = llamalab.load("hf://tests/llama3-scaled", backend="numpy", context=256)
    ids, logits = expected("llama3-scaled")
    assert distance(model.logits(ids), logits) < 1e-4
    assert model.tokenizer.encode("The lamp") == tiny("llama3-scaled").tokenizer.encode("The lamp")


if __name__ == "__main__":
    lines = [*names(), *words()]
    if broken := broken_promises(RECORD.read_text(encoding="utf-8").splitlines(), lines):
        advice = (
            "To break one on purpose, delete its line by hand, and give the upgrade step in CHANGELOG.md."
        )
        raise SystemExit("\n".join([f"These lines of {RECORD.name} have lost something:", *broken, advice]))
    RECORD.write_text("\n".join(lines) + "\n", encoding="utf-8", newline="\n")
