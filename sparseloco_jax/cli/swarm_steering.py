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
from sparseloco_jax.legacy.swarm.buckets import require_upgraded
from sparseloco_jax.swarm import founder
from sparseloco_jax.swarm.opening import open_store
from sparseloco_jax.swarm.protocol import amending, evidence
from sparseloco_jax.swarm.protocol.records import Amendment
from sparseloco_jax.swarm.store import snapshots
from sparseloco_jax.swarm.store.store import Store
from sparseloco_jax.swarm.trainer import amendments, runs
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
class _AmendFlags:
    """Changes a swarm from its next round on, or extends one that has finished."""

    store: tyro.conf.Positional[str]
    """The swarm."""
    key: Path | None = None
    """The founder's key file."""
    rounds: int | None = None
    """Where a swarm made by `swarm.create` ends. The trainer's has --steps."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _RollbackFlags(_AmendFlags):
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
    opened, key = founder.open_as_founder(flags.store, flags.key)
    shared = {own: trainer.pop(name, None) for own, name in founder.IN_TRAINER.items()}
    shared |= {name: shared.pop(f"outer_{name}") for name in ("stride", "keep")}
    if trainer and "trainer" not in opened.log.terms.config:
        raise UserError(
            f"This swarm runs its founder's own loop, which has no {next(iter(trainer))}. Its "
            "length is --rounds."
        )
    revise = founder.revision(
        rules, flags.rounds, config=settings.nested(trainer.items()), **shared
    )
    _tell(opened, founder.steer(opened, key, revise, back_to=given.get("round")))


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


def _tell(opened: Store, amendment: Amendment) -> None:
    print(f"From round {amendment.start}:")
    for change in amending.describe(opened.log.history, amendment):
        print(f"  {printable(change)}")
    admitted = sum(map(opened.log.members.admits, opened.log.members.table))
    if (quorum := opened.log.rules(amendment.round).settings.quorum) > admitted:
        _log.warning(
            f"Round {amendment.round} still needs {quorum} payloads, and only {admitted} peers "
            "are admitted. Admit more, or lower --quorum, which holds at once."
        )
    elif amendment.settings.quorum > admitted:
        _log.warning(f"Only {admitted} peers are admitted, so the swarm will then wait for more.")


def amend(argv: list[str]) -> None:
    _steer(_AmendFlags, "amend", argv)


def rollback(argv: list[str]) -> None:
    _steer(_RollbackFlags, "rollback", argv)


def handover(store: str, public_key: str, /, key: Path | None = None) -> None:
    """Offers the founder's rights to another key. They stay with this one until that accepts.

    Args:
        store: The swarm.
        public_key: What `keygen` printed for the new key. The founder's own withdraws an offer.
        key: The present founder's key file.
    """
    swarm.hand_over(store, public_key, key=key)
    if open_store(store).log.offered_to:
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
    opened = open_store(store)
    require_upgraded(opened, store)
    newest = opened.run(evidence.newest_agreement(opened.log)).round
    probes = [key for key in opened.keys("probes") if re.fullmatch("probes/[0-9a-f]{32}", key)]
    opened.clock.parallel(opened.delete, probes)
    count = snapshots.prune(opened, newest, opened.delete) + len(probes)
    print(f"Deleted {count} objects.")


def upgrade(
    store: str,
    /,
    key: Path | None = None,
    path: Annotated[tuple[str, ...], tyro.conf.arg(name="data.path")] = (),
    tokenizer: Annotated[str | None, tyro.conf.arg(name="data.tokenizer")] = None,
) -> None:
    """Brings a swarm that an earlier release founded to this one. If it is cut short, repeat it.

    Args:
        store: The swarm. It goes on from the last state that its peers agreed on.
        key: The founder's key file.
        path: A copy of the swarm's data, if that is no longer where `init` found it.
        tokenizer: Likewise.
    """
    if "trainer" not in open_store(store).log.terms.config:
        raise UserError(
            "This swarm runs its founder's own loop, which alone knows its model. Call "
            "sparseloco_jax.swarm.upgrade(store, params, key=, compressor=, outer=) there."
        )
    round = runs.upgrade(store, key, path, tokenizer)
    print(f"The swarm goes on from round {round}. Its peers now join with this release.")
