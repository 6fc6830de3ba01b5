#!/usr/bin/env bash
# Installs the package into .venv and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE  # The tests start many processes, each of which would compile anew.

[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/pip install --quiet --constraint constraints.txt --editable ".[test]"
exec .venv/bin/pytest -n 2 --dist loadgroup "$@"
