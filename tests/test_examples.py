import difflib
import doctest
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import sparseloco_jax as sl
from tests import hlo

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize("name", ["optax_loop", "diloco_loop", "diloco_loop_sparse"])
def test_an_example_learns(name):
    assert runpy.run_path(str(EXAMPLES / f"{name}.py"))["final_loss"] < 0.1


def test_a_diloco_loop_adopts_the_chain_in_under_ten_lines():
    before, after = (
        (EXAMPLES / name).read_text().splitlines()[1:]
        for name in ("diloco_loop.py", "diloco_loop_sparse.py")
    )
    assert 0 < sum(line[0] in "+-" for line in difflib.ndiff(before, after)) < 10


@pytest.mark.slow
def test_five_lines_turn_a_jit_loop_from_dense_gradients_to_payloads(tmp_path):
    lines = (EXAMPLES / "jit_loop.py").read_text().splitlines(keepends=True)
    plain = [line for line in lines if "# added" not in line]
    assert len(lines) - len(plain) == 5
    (tmp_path / "plain.py").write_text("".join(plain))
    before, after = map(runpy.run_path, (f"{tmp_path}/plain.py", f"{EXAMPLES}/jit_loop.py"))
    assert max(before["final_loss"], after["final_loss"]) < 0.3

    def sent(example, sync):
        return sl.link_bytes(example["compiled"], example["mesh"], "data", sync=sync)

    assert sent(before, sync=False) >= 4 * 128 * 64
    # From each of two devices, a chunk and the stride's two lengths.
    assert sent(after, sync=True) == pytest.approx(2 * 4 * (37 + 2), rel=0.05)
    assert sent(after, sync=False) == 0


@pytest.mark.parametrize(("name", "tiles"), [("sharded_model", 8), ("jit_sharded_loop", 2)])
def test_a_sharded_example_learns_and_only_payloads_cross(name, tiles):
    example = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert example["final_loss"] < 0.3
    gather = hlo.assert_only_payloads_cross(example["compiled"].as_text(), 2, fsdp=2)
    assert gather.shapes == [("u32", 37 * tiles)]


@pytest.mark.parametrize("name", [n for n in sl.__all__ if ">>>" in getattr(sl, n).__doc__])
def test_a_docstring_example_holds(name):
    names = {"sl": sl, "jax": jax, "jnp": jnp, "optax": optax}
    test = doctest.DocTestParser().get_doctest(getattr(sl, name).__doc__, names, name, None, None)
    assert doctest.DocTestRunner().run(test).failed == 0
