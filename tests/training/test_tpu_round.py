"""The paper's run, through the real TPU compiler."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import hlo

SCRIPT = Path(__file__).parents[2] / "scripts" / "compile_for_tpu.py"


@pytest.mark.tpu_compiler
def test_llama_512m_fits_sorts_nothing_and_sends_only_payloads(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSELOCO_HLO", str(tmp_path))
    # The script fails if the round is over the chip's memory or its sync has a sort.
    subprocess.run([sys.executable, SCRIPT, "llama-512m"], check=True, timeout=900)
    text = (tmp_path / "llama-512m.txt").read_text()
    assert "sparseloco_compress" in text
    assert "sparseloco_average" in text
    crossing = hlo.across_replicas(text, 8, fsdp=2)
    large = [c for c in crossing if sum(size for _, size in c.shapes) > 8]
    assert {dtype for c in large for dtype, _ in c.shapes} == {"u32"}
    assert not any(re.search("while|transpose", c.name) for c in crossing)
