"""A swarm's frozen weights. The founder's signed settings hold the hash that vouches for them."""

import dataclasses
from functools import partial
from typing import Any

from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.store.store import Store
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.storage import frozen


def upload(store: Store, config: Config, weights: Any) -> Config:
    """Gives the settings that name them. All hosts call it."""

    def put(hash: str, data: bytes) -> None:
        if not store.put_back(key := records.file_key(hash), data):
            raise records.Damaged([key], "Delete it, or choose another store.")

    return dataclasses.replace(config, frozen_hash=frozen.write(weights, put))


def _download(store: Store, hash: str) -> bytes:
    data = store.get(key := records.file_key(hash), records.LARGEST_PART) or b""
    if records.sha256(data) != hash:
        raise records.Damaged(
            [key], "It holds frozen weights. Copy it from any peer's checkpoints/frozen/."
        )
    return data


def source(store: Store) -> frozen.Get:
    return partial(_download, store)
