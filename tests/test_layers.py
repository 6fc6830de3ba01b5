"""Imports run one way, as docs/architecture.md draws them."""

import ast
import graphlib
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "sparseloco_jax"
LAYERS = [
    "errors atomic",
    "settings hosts hub buckets named_code legacy",
    "compress",
    "transforms wire models data",
    "legacy.conversations",
    "legacy.reading",
    "legacy.corpora",
    "legacy.usage",
    "training",
    "swarm.protocol",
    "swarm.store",
    "swarm.state swarm.views",
    "swarm.peer",
    "swarm",
    "cli",
]
HEIGHT = {unit: height for height, layer in enumerate(LAYERS) for unit in layer.split()}
FILES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path.parent != PACKAGE or not path.name.startswith("__")
}


def imported(module):
    """Every dotted name that is imported when the code runs, also inside functions."""
    tree = ast.parse(FILES[module].read_text())
    tree.body = [x for x in tree.body if not ast.unparse(x).startswith("if TYPE_CHECKING:")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def ours(module):
    names = (n.removeprefix("sparseloco_jax.") for n in imported(module) if "sparseloco_jax." in n)
    return {name if name in FILES else name.rpartition(".")[0] for name in names} & FILES.keys()


def unit(module):
    return max((u for u in HEIGHT if f"{module}.".startswith(f"{u}.")), key=len)


def test_no_layer_imports_one_above_or_beside_it():
    pairs = [(module, other) for module in FILES for other in ours(module)]
    assert len(pairs) > 300
    crossing = [(a, b) for a, b in pairs if unit(a) != unit(b)]
    assert [(a, b) for a, b in crossing if HEIGHT[unit(a)] <= HEIGHT[unit(b)]] == []


def test_no_modules_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter({module: ours(module) for module in FILES})
    assert set(order.static_order()) == set(FILES)


def test_the_protocol_reaches_no_file_clock_or_network():
    edge = {"os", "pathlib", "time", "socket", "threading", "random", "logging", "obstore"}
    protocol = [module for module in FILES if module.startswith("swarm.protocol.")]
    assert len(protocol) > 5
    assert [(m, n) for m in protocol for n in imported(m) if n.split(".")[0] in edge] == []
