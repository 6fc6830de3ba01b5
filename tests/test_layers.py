"""Imports run one way, as docs/architecture.md draws them."""

import ast
import collections
import graphlib
import re
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "sparseloco_jax"
LAYERS = [
    "errors atomic",
    "settings hosts hub buckets named_code legacy",
    "compress",
    "transforms wire models data",
    "frameworks legacy.conversations",
    "legacy.reading",
    "legacy.corpora",
    "legacy.usage",
    "training",
    "swarm.protocol",
    "swarm.store",
    "swarm.anchor swarm.views swarm.journal swarm.key_files swarm.peer",
    "swarm.worker legacy.swarm",
    "swarm.opening",
    "swarm.exchange",
    "swarm.trainer.amendments",
    "swarm.founder",
    "swarm.trainer",
    "swarm",
    "swarm.bittensor",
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
    edge = {"os", "pathlib", "time", "socket", "threading", "random", "logging", "obstore", "jax"}
    protocol = [module for module in FILES if module.startswith("swarm.protocol.")]
    assert len(protocol) > 5
    assert [(m, n) for m in protocol for n in imported(m) if n.split(".")[0] in edge] == []


def test_no_class_name_has_two_meanings():
    trees = {module: ast.walk(ast.parse(path.read_text())) for module, path in FILES.items()}
    found = [
        (x.name, module) for module in trees for x in trees[module] if isinstance(x, ast.ClassDef)
    ]
    counts = collections.Counter(name.lstrip("_") for name, _ in found)
    assert sorted(pair for pair in found if counts[pair[0].lstrip("_")] > 1) == []


def test_no_script_imports_the_tests():
    for path in (PACKAGE.parent / "scripts").rglob("*.py"):
        assert not re.search(r"^\s*(from|import) tests\b", path.read_text(), re.MULTILINE), path


def test_the_swarm_loads_neither_flax_nor_the_trainer():
    program = "import sys, sparseloco_jax.swarm; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", program], check=True, stdout=subprocess.PIPE, text=True
    )
    assert "sparseloco_jax.swarm.exchange" in loaded.stdout
    assert not re.findall(r"flax|orbax|sparseloco_jax\.(?:training|models|data)", loaded.stdout)
