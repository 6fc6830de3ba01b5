"""Payloads to entropy-coded bytes and back. docs/wire.md specifies the format."""

from sparseloco_jax.errors import require

require("constriction", "swarm")

from sparseloco_jax.wire.message import dumps, loads  # noqa: E402
from sparseloco_jax.wire.reader import WireError  # noqa: E402

__all__ = ["WireError", "dumps", "loads"]
