"""A peer's programs, through the real GPU compiler."""

import subprocess
import sys

import pytest

from tests.conftest import ROOT


@pytest.mark.gpu_compiler
def test_a_peer_with_8b_weights_fits_eight_h100s():
    command = [sys.executable, ROOT / "scripts" / "compile_peer_for_gpu.py", "llama-8b"]
    printed = subprocess.run(command, check=True, timeout=900, stdout=subprocess.PIPE, text=True)
    for name in "step", "compress", "pack", "average", "checkpoint":
        assert name in printed.stdout
