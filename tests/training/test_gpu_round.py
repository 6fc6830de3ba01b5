"""Whole rounds, through the real GPU compiler."""

import re
import subprocess
import sys

import pytest

from tests import hlo
from tests.conftest import ROOT

# It fails if the round is over a card's memory or its sync has a sort.
SCRIPT = ROOT / "scripts" / "compile_for_gpu.py"


@pytest.mark.gpu_compiler
def test_llama_512m_fits_eight_h100s_and_sends_only_payloads(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSELOCO_HLO", str(tmp_path))
    subprocess.run([sys.executable, SCRIPT, "llama-512m"], check=True, timeout=900)
    text = (tmp_path / "llama-512m.txt").read_text()
    for call in (
        r"mosaic_gpu.*sparseloco_compress",
        r"mosaic_gpu.*sparseloco_average",
        "cudnn.fmha",
    ):
        assert re.search(call, text)
    crossing = hlo.across_replicas(text, 8)
    large = [c for c in crossing if sum(size for _, size in c.shapes) > 16]
    assert {dtype for c in large for dtype, _ in c.shapes} == {"u32"}
    assert not any(re.search("while|transpose", c.name) for c in crossing)


@pytest.mark.gpu_compiler
def test_a_step_of_128_wide_experts_fits_and_wastes_neither_bytes_nor_operations():
    """Only matrices of a real size show a scatter that the compiler would unroll without end."""
    command = [
        sys.executable,
        SCRIPT.with_name("compile_step.py"),
        "qwen3-30b-a3b",
        "--cards",
        "32",
    ]
    table = subprocess.run(command, check=True, timeout=900, stdout=subprocess.PIPE, text=True)
    cells = table.stdout.splitlines()[-1].replace("GB", "").split("|")
    over_the_least, operations, memory, estimate = (float(cells[n]) for n in (4, 6, 7, 8))
    assert 0.95 < over_the_least < 1.1
    assert 1 < operations < 1.25
    assert 0.9 * memory < estimate < 1.2 * memory < 1.2 * 64
