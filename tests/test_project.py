"""The shape of the project: which way imports go, and what a wheel holds."""

import ast
import graphlib
import subprocess
import sys
import zipfile
from pathlib import Path
from shutil import copytree, ignore_patterns

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {"compiler": (), "relay_ops": ("relay_ops",), "schedules": ("schedules",), "targets": ("targets",)}
LAYERS = [
    "errors", "limits", "progress", "dtypes", "files", "depfile", "targets", "runtime", "graph", "relay_ops", "opsets",
    "importers", "nnapi", "interpreter", "schedules", "passes", "lowering", "records", "cost_fit", "compilation",
    "relax", "dynamo", "quantizer", "peak", "tuning", "onnx_backend", "testing", "verification", "reports",
    "pytest_plugin", "cli", "__main__",
]  # fmt: skip


def layer(module):
    return next(i for i, name in enumerate(LAYERS) if f"{module}.".startswith(f"{name}."))


def sources():
    for folder, prefix in FOLDERS.items():
        for path in (ROOT / folder).rglob("*.py"):
            yield path, ".".join([*prefix, *path.relative_to(ROOT / folder).with_suffix("").parts])


def test_imports_go_one_way():
    """Only imports inside functions, for conveniences such as `Model.save`, may reach upward."""
    upward = []
    for path, module in sources():
        for statement in ast.parse(path.read_text()).body if module != "__init__" else ():
            imported = getattr(statement, "module", "") if isinstance(statement, ast.ImportFrom) else ""
            if imported.startswith("opsetc.") and layer(imported.removeprefix("opsetc.")) > layer(module):
                upward.append(f"{module} imports {imported}")
    assert not upward


def modules_imported(node, known, skips):
    """By the statements under `node`, but for those inside a node for which `skips` holds."""
    if isinstance(node, ast.Import):
        yield from (x.name for x in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (full if (full := f"{node.module}.{x.name}") in known else node.module for x in node.names)
    elif not skips(node):
        for child in ast.iter_child_nodes(node):
            yield from modules_imported(child, known, skips)


def import_graph(skips=lambda node: False):
    """What each module imports of the others."""
    paths = {f"opsetc.{module}".removesuffix(".__init__"): path for path, module in sources()}
    return {x: paths.keys() & modules_imported(ast.parse(path.read_text()), paths, skips) for x, path in paths.items()}


@pytest.mark.parametrize(
    ("package", "other"),
    [
        ("relay_ops.core", "relay_ops.opset"),
        ("relay_ops.kernel", "relay_ops.core"),
        ("schedules", "relay_ops.opset"),
        ("schedules.cpu", "schedules.gpu"),
        ("schedules.gpu", "schedules.cpu"),
    ],
)
def test_a_package_does_not_import_another(package, other):
    imports = import_graph()
    inside, forbidden = ({x for x in imports if f"{x}.".startswith(f"opsetc.{name}.")} for name in (package, other))
    assert len(inside) > 1 and len(forbidden) > 1
    assert [(module, x) for module in inside for x in imports[module] & forbidden] == []


# Each is inside a function, and is there for the reason given.
IMPORTS_THAT_CLOSE_A_CYCLE = [
    ("graph.nodes", "relay_ops.core.arithmetic"),  # the operators of `Value`
    ("opsets.node", "opsets.factory"),  # and those of `Node`
    ("opsets.node", "opsets.terminals"),
    ("graph.model", "importers.ir"),  # `Model.save`
    ("graph.model", "opsets.assembly"),  # `Model(results, parameters)`
    ("relay_ops.declaration", "relay_ops.core.conversion"),  # every op widens f16 with the ops that convert
    ("relay_ops.core.arithmetic", "relay_ops.core.reductions"),  # a division checks all its divisors
]


def test_no_package_holds_a_cycle_of_imports():
    imports = import_graph(lambda node: isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING")
    for module, late in IMPORTS_THAT_CLOSE_A_CYCLE:
        imports[f"opsetc.{module}"].remove(f"opsetc.{late}")
    graphlib.TopologicalSorter(imports).prepare()  # raises, and names the cycle
    graphlib.TopologicalSorter(import_graph(lambda node: isinstance(node, ast.FunctionDef | ast.If))).prepare()


def test_the_importers_hold_no_cycle_of_imports():
    """Here, those under TYPE_CHECKING count too."""
    imports = {module: x for module, x in import_graph().items() if module.startswith("opsetc.importers.")}
    assert set(graphlib.TopologicalSorter(imports).static_order()) > imports.keys() > {"opsetc.importers.onnx.node"}


def test_reading_and_interpreting_do_not_load_tvm():
    script = """
import sys, numpy, onnx.parser, opsetc, opsetc.relay_ops
opsetc.relay_ops.registry()
text = '<ir_version: 8, opset_import: ["": 17]> net (float[2] x) => (float[2] y) { y = Softmax(x) }'
print(opsetc.interpret(onnx.parser.parse_model(text), [numpy.zeros(2, "f")])["y"], "tvm" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[0.5 0.5] False\n"


def test_a_wheel_holds_every_module_and_the_runtime(tmp_path):
    copytree(ROOT, tmp_path / "source", ignore=ignore_patterns(".*", "tests", "build", "*.egg-info", "__pycache__"))
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, tmp_path / "source"], check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
    assert names >= {f"opsetc/{module.replace('.', '/')}.py" for _, module in sources()}
    assert names >= {f"opsetc/runtime/{path.name}" for path in (ROOT / "compiler/runtime").glob("*.[ch]")}
    assert names >= {"opsetc/runtime/loader.mjs", "opsetc/runtime/runner.mjs"}
