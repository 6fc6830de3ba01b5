"""Keys on disk: a peer's own, lists of public ones, and the founder's that a peer has pinned."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import filelock
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.keys import Key, parse_public
from sparseloco_jax.swarm.protocol.log import Log

_PIN = "founder.json"


def default_path() -> Path:
    config = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return Path(config) / "sparseloco" / "key.pem"


def load(path: Path | str | None = None, *, make: bool = False) -> Key:
    """Reads a key file. With `make`, writes a new one, for its owner only, if there is none."""
    path = default_path() if path is None else Path(path).expanduser()
    try:
        if make and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(path.with_name(f".{path.name}.lock")):
                if not path.exists():
                    write_atomically(path, Key().pem(), mode=0o600)
        private = serialization.load_pem_private_key(_as_ascii(path.read_bytes()), None)
    except OSError as error:
        raise UserError(f"Cannot use the key file {path}: {error.strerror}.") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        private = None
    if not isinstance(private, Ed25519PrivateKey):
        raise UserError(
            f"{path} is not an unencrypted Ed25519 private key in PEM form. Make one with: "
            "sparseloco swarm keygen --key NEW_FILE"
        )
    return Key(private)


def store_note(path: Path | str | None, run: str) -> Path:
    """Beside a founder's key: where it writes to the run that others know by a public address."""
    path = default_path() if path is None else Path(path).expanduser()
    return path.with_name(f".{path.name}.{run[:16]}")


def _as_ascii(pem: bytes) -> bytes:
    """A key that was copied through Windows may have gained a byte-order mark, or be UTF-16."""
    return pem.decode("utf-16" if pem[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").encode()


def public_keys(path: Path) -> dict[str, str | None]:
    """Each line has a public key, and perhaps a name. # starts a comment."""
    try:
        text = _as_ascii(path.read_bytes()).decode()
    except UnicodeError:
        raise UserError(f"{path} is not text in UTF-8 or UTF-16.") from None
    found: dict[str, str | None] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if not (words := line.partition("#")[0].replace(",", " ").split()):
            continue
        try:
            key, name = parse_public(words[0]), " ".join(words[1:]) or None
        except UserError as error:
            raise UserError(f"{path}, line {number}: {error}") from None
        if found.setdefault(key, name) != name:
            raise UserError(f"{path}, line {number}: that key has another name further up.")
    if not found:
        raise UserError(f"{path} holds no public key.")
    return found


class _Pin(records.Record, frozen=True):
    store: str
    terms: records.Hex
    """The hash of run.json's, which a former founder could otherwise sign anew."""
    founders: list[records.Hex]
    """From the first to the latest that this peer has seen."""
    named: tuple[records.Hex, ...] = ()
    """By the user. An upgraded swarm's log lacks the founders from before."""


def _pin(log: Log, store: str, named: Iterable[str] = ()) -> _Pin:
    place = store.rstrip("/") if "://" in store else str(Path(store).expanduser().absolute())
    return _Pin(ascii(place)[1:-1], log.terms.hash, log.founders, (*sorted(named),))


def check_pin(
    directory: Path, log: Log, store: str, named: str | None, *, own: bool = True
) -> None:
    """Refuses a swarm that the founder who is pinned in `directory` does not stand behind.

    A key that the user has `named`, and that is new here, goes first. The pin of a directory
    that is not the peer's `own` counts only if it is of the same store.
    """
    path, now = directory / _PIN, _pin(log, store)
    try:
        pin = records.parse(path.read_bytes(), _Pin)
    except (FileNotFoundError, NotADirectoryError):
        return
    except records.Invalid:
        raise UserError(f"{path} is damaged. Delete it, and name the founder's key.") from None
    if not (own or pin.store == now.store) or named not in (None, *pin.founders, *pin.named):
        return
    followed = pin.terms == now.terms and pin.founders == now.founders[: len(pin.founders)]
    if not followed and pin.founders[-1:] != now.founders[:1]:
        raise UserError(
            f"This peer knows the swarm's founder as {pin.founders[-1]}, but the store now holds a "
            f"run that {log.terms.founder} signed. It may have been tampered with. If the "
            f"founder tells you that it is right, delete {path}."
        )


def pin(directory: Path, log: Log, store: str, founder: str | None = None) -> None:
    """So that no other run.json can take a peer over. It keeps up with later hand-overs."""
    path, named = directory / _PIN, {founder} if founder else set()
    with contextlib.suppress(FileNotFoundError):
        named.update(records.parse(path.read_bytes(), _Pin).named)
    log.handed_over = lambda: write_atomically(path, _pin(log, store, named).data)
    log.handed_over()
