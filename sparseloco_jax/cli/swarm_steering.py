"""The founder's commands for a swarm that has started."""

import dataclasses
import itertools
import logging
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, get_args

import tyro

from sparseloco_jax import settings, swarm
from sparseloco_jax.errors import UserError, printable
from sparseloco_jax.swarm.peer import amendments, founder
from sparseloco_jax.swarm.protocol import amending
from sparseloco_jax.swarm.protocol.records import Amendment
from sparseloco_jax.swarm.store import snapshots, steering
from sparseloco_jax.swarm.store.charter import Charter
from sparseloco_jax.training.config import Config

_log = logging.getLogger(__name__)
_RULES = [field.name for field in dataclasses.fields(swarm.Settings) if field.name != "slots"]
_SWITCHES = [f.name for f in dataclasses.fields(swarm.Settings) if f.type in (bool, bool | None)]


def _optional(kind: Any, names: list[str], prefix: str = "") -> list[Any]:
    """Fields for `make_dataclass` that are None unless their flag is given."""
    fields = []
    for field in dataclasses.fields(kind):
        name, of = prefix + field.name, field.type
        if dataclasses.is_dataclass(of):
            fields += _optional(of, names, f"{name}.")
        elif name in names:
            shown = get_args(of)[0] if type(None) in get_args(of) else of
            about = tyro.conf.arg(name=name, help="As for `init`.", help_behavior_hint="")
            hint = Annotated[shown | None, about]  # type: ignore[valid-type]
            fields.append((name.replace(".", "__"), hint, None))
    return fields


@dataclasses.dataclass(frozen=True)
class _Amend:
    """Changes a swarm from its next round on, or extends one that has finished."""

    store: tyro.conf.Positional[str]
    """The swarm."""
    key: Path | None = None
    """The founder's key file."""
    rounds: int | None = None
    """Where a swarm made by `swarm.create` ends. The trainer's has --steps."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Rollback(_Amend):
    """Goes on from a milestone, with the same members. It also takes the flags of `amend`."""

    round: int
    """The milestone."""


def _steer(base: type, command: str, argv: list[str]) -> None:
    names = list(amendments.AMENDABLE)
    fields = _optional(swarm.Settings, _RULES) + _optional(Config, names)
    kind = dataclasses.make_dataclass("Flags", fields, bases=(base,), frozen=True)
    flags: Any
    flags, unknown = tyro.cli(
        kind,
        args=with_values(argv, _SWITCHES),
        prog=f"sparseloco swarm {command}",
        description=base.__doc__,
        return_unknown_args=True,
    )
    if unknown:
        can = ", ".join(f"--{name.replace('_', '-')}" for name in (*names, *_RULES))
        raise UserError(f"{unknown[0].partition('=')[0]} cannot be amended. These can: {can}.")
    given = {n.replace("__", "."): v for n, v in vars(flags).items() if v is not None}
    rules = {name: given[name] for name in _RULES if name in given}
    # tyro reads None as a flag that was left out.
    for flag in re.findall(r"(?:^| )--(\S+)[ =]None(?= |$)", " ".join(argv)):
        if (name := flag.replace("-", "_")) in _RULES:
            rules[name] = None
        elif name != "key":
            raise UserError(f"--{flag} needs a value.")
    trainer = {name: given[name] for name in names if name in given}
    charter, key = founder.open_as_founder(flags.store, flags.key)
    chains = trainer.pop("compress.k", None), trainer.pop("outer.learning_rate", None)
    if trainer and "trainer" not in charter.terms.config:
        raise UserError(
            f"This swarm runs its founder's own loop, which has no {next(iter(trainer))}. Its "
            "length is --rounds."
        )
    revise = amendments.revision(rules, flags.rounds, *chains, settings.nested(trainer.items()))
    _tell(charter, steering.amend(charter, key, revise, back_to=given.get("round")))


def with_values(argv: list[str], switches: list[str]) -> list[str]:
    """Lets --score and --no-score stand alone, though such settings may also be left unset."""
    flags = [name.replace("_", "-") for name in switches]
    spelled = {f"--{f}": f"--{f}=True" for f in flags} | {
        f"--no-{f}": f"--{f}=False" for f in flags
    }
    return [
        word if value in ("True", "False", "None") else spelled.get(word, word)
        for word, value in itertools.pairwise([*argv, ""])
    ]


def _tell(charter: Charter, amendment: Amendment) -> None:
    print(f"From round {amendment.start}:")
    for change in amending.describe(charter.history, amendment):
        print(f"  {printable(change)}")
    admitted = sum(map(charter.members.admits, charter.members.table))
    if (quorum := charter.rules(amendment.round).settings.quorum) > admitted:
        _log.warning(
            f"Round {amendment.round} still needs {quorum} payloads, and only {admitted} peers "
            "are admitted. Admit more, or lower --quorum, which holds at once."
        )
    elif amendment.rules.quorum > admitted:
        _log.warning(f"Only {admitted} peers are admitted, so the swarm will then wait for more.")


def amend(argv: list[str]) -> None:
    _steer(_Amend, "amend", argv)


def rollback(argv: list[str]) -> None:
    _steer(_Rollback, "rollback", argv)


def handover(store: str, public_key: str, /, key: Path | None = None) -> None:
    """Offers the founder's rights to another key. They stay with this one until that accepts.

    Args:
        store: The swarm.
        public_key: What `keygen` printed for the new key. The founder's own withdraws an offer.
        key: The present founder's key file.
    """
    swarm.hand_over(store, public_key, key=key)
    if founder.open_charter(store).offered_to:
        print("Offered. This key stays the founder until the new one runs, with its own --key:")
        print(f"  sparseloco swarm accept {printable(shlex.quote(store))}")
    else:
        print("No offer is open now.")


def accept(store: str, /, key: Path | None = None) -> None:
    """Takes the founder's rights, for good, with the key that `handover` offered them to.

    Args:
        store: The swarm.
        key: The new founder's key file.
    """
    swarm.accept(store, key=key)
    print("This key is the founder now. The old one is still a peer, unless you revoke it.")


def prune(store: str, /) -> None:
    """Deletes what two newer snapshots have made unnecessary, for peers that may not. No key.

    Args:
        store: The swarm.
    """
    charter = founder.open_charter(store, writes=False)
    newest = next((s.position.round for s in snapshots.trusted(charter)), 0)
    probes = [
        key for key in charter.store.keys("probes") if re.fullmatch("probes/[0-9a-f]{32}", key)
    ]
    charter.store.clock.parallel(charter.store.delete, probes)
    count = snapshots.prune(charter, newest, charter.store.delete) + len(probes)
    print(f"Deleted {count} objects.")
