import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "scripts" / "accept.py"


@pytest.mark.slow
def test_a_cpu_is_accepted_in_one_table(tmp_path):
    command = [sys.executable, SCRIPT, "--out", tmp_path / "table.md", "--patience", "4"]
    subprocess.run(command, check=True)
    head, _, _, _, *rows = (tmp_path / "table.md").read_text().splitlines()
    assert head.startswith("1 × cpu")
    assert [row.split(" | ")[1] for row in rows] == [
        *["passed"] * 5,
        "measured",
        "compiled",
        "measured",
        "measured",
    ]


def test_a_check_that_does_not_finish_fails_the_command(tmp_path):
    command = [sys.executable, SCRIPT, "--out", tmp_path / "table.md", "--only", "kernels"]
    assert subprocess.run([*command, "--patience", "0.001"]).returncode == 1
    assert "| kernels | FAILED | Unfinished" in (tmp_path / "table.md").read_text()
