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
def test_a_mixture_of_128_wide_experts_compiles_and_fits():
    """Only matrices of a real size show a scatter that the compiler would unroll without end."""
    command = [sys.executable, SCRIPT, "qwen3-30b-a3b"]
    table = subprocess.run(command, check=True, timeout=900, stdout=subprocess.PIPE, text=True)
    assert "| 30,532,122,624 | 128 × H100 | 4 × 32 |" in table.stdout
