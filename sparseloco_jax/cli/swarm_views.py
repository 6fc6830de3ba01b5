"""The commands of `sparseloco swarm` that show a swarm. Reading the store is enough for them."""

import contextlib
import json
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sparseloco_jax import swarm
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm import key_files
from sparseloco_jax.swarm.opening import PATIENCE, open_store
from sparseloco_jax.swarm.protocol import keys
from sparseloco_jax.swarm.protocol.ratings import beyond
from sparseloco_jax.swarm.store import policies
from sparseloco_jax.swarm.store.store import Store
from sparseloco_jax.swarm.trainer import runs
from sparseloco_jax.swarm.views import commands, standings
from sparseloco_jax.swarm.views import status as statuses
from sparseloco_jax.swarm.views.server import Watcher
from sparseloco_jax.swarm.views.timeline import Timeline

_log = logging.getLogger(__name__)


def read_only(store: str, founder: str | None = None, patience: float = PATIENCE) -> Store:
    return open_store(store, founder and keys.parse_public(founder), patience=patience)


def _print_json(data: Any) -> None:
    print(json.dumps(data, indent=2))


def _require_positive(**flags: float | None) -> None:
    for name, value in flags.items():
        if value is not None and not value >= 1:
            raise UserError(f"--{name} must be at least 1, not {value}.")


def status(store: str, /, rounds: int = 10, json: bool = False) -> None:
    """Shows the round, the loss, the time left, each peer's state and timings, and the exclusions.

    Args:
        store: The swarm.
        rounds: How many rounds to look back.
        json: Print JSON.
    """
    _require_positive(rounds=rounds)
    found = statuses.report(opened := read_only(store), rounds)
    if json:
        _print_json(found)
    else:
        statuses.show(found, () if found["round"] else commands.for_joining(opened.log, store))


def watch(
    store: str,
    /,
    port: int = 8700,
    host: str = "127.0.0.1",
    every: int = 5,
    founder: str | None = None,
) -> None:
    """Serves a live page about a swarm, until Ctrl-C.

    Args:
        store: The swarm.
        port: Where to listen; 0 for any free port.
        host: The address to listen on. With another, whoever can reach it can read the page.
        every: Seconds between looks at the store, while a page is open.
        founder: The public key that must have signed the run.
    """
    if not 1 <= every <= 86400:
        raise UserError(f"--every must be from 1 to 86400, not {every}.")
    if not 0 <= port < 2**16:
        raise UserError(f"--port must be from 0 to 65535, not {port}.")
    watcher = Watcher(read_only(store, founder), commands.absolute(store), host, port, every)
    with watcher.serving(), contextlib.suppress(KeyboardInterrupt):
        print(f"Watching at {watcher.url} until Ctrl-C.", flush=True)
        watcher.follow(threading.Event())


def ratings(
    store: str, /, rounds: int = standings.ROUNDS, json: bool = False, csv: bool = False
) -> None:
    """Shows each peer's rating, its work and its faults.

    Args:
        store: The swarm.
        rounds: How many rounds to look back.
        json: Print JSON.
        csv: Print CSV.
    """
    _require_positive(rounds=rounds)
    if json and csv:
        raise UserError("Choose one of --json and --csv.")
    timeline = Timeline(read_only(store))
    timeline.read_last(rounds)
    show = _print_json if json else standings.write_csv if csv else standings.show
    show(standings.table(timeline, rounds))


def choose(
    store: str,
    /,
    keep: int,
    revoke: bool = False,
    rounds: int = standings.ROUNDS,
    key: Path | None = None,
) -> None:
    """Names the peers that are not among the best rated. It spares new peers and the founder.

    Args:
        store: The swarm.
        keep: How many of the rated peers stay.
        revoke: Also revoke the others. Run that on the founder's machine.
        rounds: How many rounds to look back.
        key: The founder's key file.
    """
    _require_positive(rounds=rounds)
    timeline = Timeline(opened := read_only(store))
    if key and (signer := key_files.load(key)).public != opened.log.offered_to:
        opened.run(opened.log.require_founder(signer))
    if keep < (quorum := opened.log.rules(timeline.round).settings.quorum):
        raise UserError(f"--keep must be at least the quorum, {quorum}, not {keep}.")
    timeline.read_last(rounds)
    members, rated = opened.log.members, standings.rated(timeline, rounds)
    others = beyond(rated, filter(members.admits, members.table), keep)
    for peer in (others := [peer for peer in others if peer != opened.log.founder]):
        if revoke:
            swarm.revoke(store, peer, key=key)
        action = "Revoked" if revoke else "--revoke would revoke"
        print(f"{action} {members.name(peer)}, rated {rated[peer].value:.1f}.")
    if not others:
        print(f"Nobody needs to go: at most {keep} peers, and the founder, have a settled rating.")


def policy(
    store: str,
    role: policies.Role,
    /,
    data: tuple[str, ...] | None = None,
    founder: str | None = None,
) -> None:
    """Prints an S3 policy with no more rights than a role needs.

    Args:
        store: The swarm, as s3://BUCKET/PATH.
        role: Whose credentials the policy is for.
        data: Corpora on S3 that it may read too. Default: for a peer, those that the swarm names.
        founder: The public key that must have signed the run that names them.
    """
    policies.policy(store, role)
    if others := [url for url in data or () if not url.startswith(("s3://", "s3a://"))]:
        raise UserError(f"--data takes s3://BUCKET/PATH, not {others[0]!r}.")
    if founder is not None or (data is None and role == "peer"):
        try:
            opened = read_only(store, founder, patience=2)
        except UserError as error:
            if founder is not None:
                raise
            _log.warning(f"The policy lets peers read no corpus. Name it with --data. {error}")
        else:
            if data is None and role == "peer" and "trainer" in opened.log.terms.config:
                data = runs.config_of(opened).data.path
    _print_json(policies.policy(store, role, data or ()))


COMMANDS: list[Callable[..., None]] = [status, watch, ratings, choose, policy]
