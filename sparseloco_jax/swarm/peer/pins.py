"""A peer keeps the founder's key that it first saw, so that no other run.json can take it over."""

from pathlib import Path

import msgspec

from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.store.charter import Charter

FILE = "founder.json"


class Pin(records.Record, frozen=True):
    store: str
    run: records.Hex
    """A hash of what run.json fixes, which a former founder could otherwise sign anew."""
    founders: list[records.Hex]
    """From the first to the latest that this peer has seen."""


def _pin(charter: Charter, store: str) -> Pin:
    terms = charter.terms
    fixed = msgspec.json.encode([terms.id, terms.model, terms.state, terms.config], order="sorted")
    place = store.rstrip("/") if "://" in store else str(Path(store).expanduser().absolute())
    return Pin(ascii(place)[1:-1], records.sha256(fixed), charter.founders)


def check(
    directory: Path, charter: Charter, store: str, named: str | None, *, own: bool = True
) -> None:
    """Refuses a swarm that the founder who is pinned in `directory` does not stand behind.

    A key that the user has `named`, and that is new here, goes first. The pin of a directory
    that is not the peer's `own` counts only if it is of the same store.
    """
    path, now = directory / FILE, _pin(charter, store)
    try:
        pin = records.parse(path.read_bytes(), Pin)
    except (FileNotFoundError, NotADirectoryError):
        return
    except records.Invalid:
        raise UserError(f"{path} is damaged. Delete it, and name the founder's key.") from None
    if not (own or pin.store == now.store) or named not in (None, *pin.founders):
        return
    followed = pin.run == now.run and pin.founders == now.founders[: len(pin.founders)]
    if not followed and pin.founders[-1:] != now.founders[:1]:
        raise UserError(
            f"This peer knows the swarm's founder as {pin.founders[-1]}, but the store now holds a "
            f"run that {charter.first_founder} signed. It may have been tampered with. If the "
            f"founder tells you that it is right, delete {path}."
        )


def hold(directory: Path, charter: Charter, store: str) -> None:
    """Writes the pin into a peer's directory, and keeps it up with later hand-overs."""

    def write() -> None:
        write_atomically(directory / FILE, _pin(charter, store).encode())

    write()
    charter.handovers.extended = write
