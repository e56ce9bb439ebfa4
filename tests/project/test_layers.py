"""Imports point one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import mclog

ROOT = Path(mclog.__file__).parent
# A folder may import those on earlier lines, and none on its own.
LAYERS = [
    ["errors", "wording", "progress", "jit"],
    ["pool"],
    ["compiled", "options"],
    ["stats", "io"],
    ["mdp", "log"],
    ["features"],
    ["policies"],
    ["results"],
    ["diagnostics", "simulators"],
    ["estimators"],
    ["control", "charts"],
    ["api"],
    ["cli"],
    ["__main__"],
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}
TREES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for path in ROOT.rglob("*.py")
    if path.name != "__init__.py"
}


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def folder(module):
    return module.split(".")[1]


def test_no_module_imports_a_higher_layer():
    upward = [
        (module, other)
        for module, tree in TREES.items()
        for other in imported(ast.walk(tree))
        if other in TREES
        and folder(other) != folder(module)
        and HEIGHT[folder(other)] >= HEIGHT[folder(module)]
    ]
    assert upward == []


def test_imports_make_no_cycle():
    graph = {module: set(imported(ast.walk(tree))) & set(TREES) for module, tree in TREES.items()}
    assert set(TopologicalSorter(graph).static_order()) == set(TREES)


def test_statistics_see_only_arrays():
    libraries = {
        name.split(".")[0]
        for module, tree in TREES.items()
        if folder(module) in ("stats", "mdp")
        for name in imported(ast.walk(tree))
    }
    assert not libraries & {"polars", "pyarrow", "click", "rich", "os", "pathlib"}


def test_only_the_command_line_prints():
    printing = {
        folder(module)
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in ("print", "click.echo", "sys.stdout.write")
    }
    assert printing == {"cli"}
