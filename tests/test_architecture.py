import ast
import graphlib

from tests.support import ROOT, python

# As docs/architecture.md draws them. A module may import from its own part and from lower layers.
LAYERS = [
    ["cli"],
    ["widgets", "exercises"],
    ["plots"],
    ["course"],
    ["measure", "drawing", "kernel_runner"],
    ["sizing"],
    ["sources"],
    ["model"],
    ["generation", "quantisation"],
    ["backends", "text", "rope"],
    ["files"],
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}
FILES = set((ROOT / "llamalab").rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def files_imported(path):
    """The package's files that this one imports anywhere: at the top, in a function or for types alone."""
    for name in imports(path):
        # The last part may be a module, or a name inside one.
        for parts in (name, name[:-1]):
            module = ROOT.joinpath(*parts)
            found = [file for file in (module.with_suffix(".py"), module / "__init__.py") if file in FILES]
            if found:
                yield found[0]
                break


def test_no_files_import_each_other():
    """Directly, or by way of other files. A CycleError lists the files of one such circle."""
    graph = {str(path): {str(other) for other in files_imported(path)} for path in FILES}
    assert str(ROOT / "llamalab/_errors.py") in graph[str(ROOT / "llamalab/__init__.py")]
    graphlib.TopologicalSorter(graph).prepare()


def test_every_folder_is_in_a_layer():
    assert {path.parent.name for path in (ROOT / "llamalab").glob("*/__init__.py")} == DEPTH.keys()


def test_imports_point_one_way():
    wrong = []
    for path in FILES:
        part = path.relative_to(ROOT / "llamalab").parts[0].removesuffix(".py")
        for name in imports(path) if part in DEPTH else ():
            target = name[1] if name[0] == "llamalab" and name[1:] else None
            if target in DEPTH and target != part and DEPTH[target] <= DEPTH[part]:
                wrong.append(f"{path.name} imports {'.'.join(name)}")
    assert wrong == []


def test_importing_the_package_loads_nothing_heavy():
    heavy = {"numba", "matplotlib", "ipywidgets", "huggingface_hub", "torch"}
    assert python("-c", f"import sys, llamalab; print({heavy} & set(sys.modules))").stdout == "set()\n"
