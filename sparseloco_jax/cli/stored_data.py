"""What the run, swarm or exported model that a command names knows of its data."""

from pathlib import Path

from sparseloco_jax.data.usage import Usage
from sparseloco_jax.training import lineage
from sparseloco_jax.training.storage import folder


def known(place: str) -> lineage.Known:
    """Of a run or a swarm."""
    if not folder.is_swarm(place):
        return lineage.known_in(Path(place).expanduser())
    from sparseloco_jax.swarm.opening import open_store  # Only a swarm needs that extra.

    store = open_store(place)
    return lineage.known_to_swarm(store.log.terms.config, store.file)


def usage(place: str, elsewhere: tuple[str, ...] = ()) -> Usage:
    if folder.is_swarm(place):
        return Usage.from_stored(known(place).notes.get("inherited", ()), place)
    return lineage.usage_of(place, elsewhere)


def usage_file(place: str) -> dict[str, bytes]:
    """For an export, so that a run which starts from it keeps to the same split."""
    return lineage.usage_file(found) if (found := usage(place)).uses else {}
