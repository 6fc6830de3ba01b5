#!/usr/bin/env bash
# Installs the package into a fresh environment, and trains with it outside the checkout.
#
#   scripts/check_install.sh [wheel | git]
#
# wheel builds the working tree; git installs its last commit by URL. Needs uv. With
# UV_RESOLUTION=lowest-direct, it takes the oldest dependencies that are allowed.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

case "${1:-wheel}" in
  wheel) UV_RESOLUTION=highest uv build --quiet --out-dir dist "$root"; package=$(echo dist/*.whl) ;;
  git) package="git+file://$root@$(git -C "$root" rev-parse HEAD)" ;;
  *) echo "usage: $0 [wheel | git]" >&2; exit 2 ;;
esac
uv venv --quiet --python "${PYTHON:-python3}" env
# Named here, the dependencies count as direct ones.
uv pip install --quiet --python env --requirements "$root/pyproject.toml" "$package"

diff --recursive --exclude __pycache__ "$root/sparseloco_jax/swarm/views/page" \
  env/lib/python*/site-packages/sparseloco_jax/swarm/views/page
env/bin/sparseloco plan llama-512m | grep -F Suggested
env/bin/sparseloco train --steps 15 --log.sample-tokens 0
grep -q val_loss runs/quickstart/metrics.jsonl

# No extra is installed, so this must say which one it needs.
status=0
env/bin/sparseloco export runs/quickstart --out model 2>refusal || status=$?
test "$status" = 2
grep -F '[hf]' refusal
echo "Installed from ${1:-wheel}, it trains on $(env/bin/python -c \
  'import jax, platform; print("Python", platform.python_version(), "and JAX", jax.__version__)')."
