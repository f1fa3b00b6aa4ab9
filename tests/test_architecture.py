import ast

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
    ["generation"],
    ["backends", "text", "rope"],
    ["files"],
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_one_way():
    wrong = []
    for path in (ROOT / "llamalab").rglob("*.py"):
        part = path.relative_to(ROOT / "llamalab").parts[0].removesuffix(".py")
        for name in imports(path) if part in DEPTH else ():
            target = name[1] if name[0] == "llamalab" and name[1:] else None
            if target in DEPTH and target != part and DEPTH[target] <= DEPTH[part]:
                wrong.append(f"{path.name} imports {'.'.join(name)}")
    assert wrong == []


def test_importing_the_package_loads_nothing_heavy():
    heavy = {"numba", "matplotlib", "ipywidgets", "huggingface_hub", "torch"}
    assert python("-c", f"import sys, llamalab; print({heavy} & set(sys.modules))").stdout == "set()\n"
