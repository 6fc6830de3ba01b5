"""Train with others through a bucket."""

import dataclasses
import json
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tyro

from sparseloco_jax import hosts, named_code, swarm
from sparseloco_jax.cli import swarm_bittensor, swarm_steering, swarm_views
from sparseloco_jax.cli.settings import split_source
from sparseloco_jax.errors import UserError, printable
from sparseloco_jax.legacy.swarm.buckets import require_upgraded
from sparseloco_jax.settings import Varies, flatten, setting, updated
from sparseloco_jax.swarm import key_files
from sparseloco_jax.swarm.clusters import admit_clusters
from sparseloco_jax.swarm.founder import admit_all
from sparseloco_jax.swarm.opening import open_store
from sparseloco_jax.swarm.protocol import keys, repairs
from sparseloco_jax.swarm.protocol.records import Damaged
from sparseloco_jax.swarm.trainer import demo, local_paths, runs
from sparseloco_jax.swarm.trainer.transport import PeerOptions
from sparseloco_jax.swarm.views import verify as verification
from sparseloco_jax.training import cluster
from sparseloco_jax.training.config import Config

USAGE = """usage: sparseloco swarm COMMAND [--help]

  init STORE [PRESET | FILE.toml]   start a swarm, and admit this machine's key
  join STORE                        train as a peer
  keygen                            print this machine's public key, made if need be
  admit STORE PUBLIC_KEY | FILE     let a peer take part, or all those in a file
  revoke STORE PEER                 shut a peer out
  amend STORE --SETTING VALUE ...   change the length, the rates, H, k, the mixture or the rules
  rollback STORE --round N          go on from a milestone
  handover STORE PUBLIC_KEY         offer the founder's rights to another key
  accept STORE                      take them, with that key
  upgrade STORE                     bring a swarm of an earlier release to this one
  prune STORE                       delete old payloads and snapshots, if the peers may not
  status STORE                      show the round, the loss, the peers and the exclusions
  watch STORE                       serve a live page on localhost
  ratings STORE                     show or export each peer's rating and work
  choose STORE --keep N             name or revoke the peers that are not among the best
  bittensor STORE --netuid N        admit a subnet's members and pay them; or commit an outbox
  policy STORE ROLE                 print an S3 policy for a peer, a pruner, a viewer or the public
  verify STORE                      check every object, and name the damaged ones
  demo [PRESET | FILE.toml]         run several peers on this machine

STORE is s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or a directory.
To read it, or to join with --outbox, its public https:// address will do."""
_TRAIN_FLAGS = "It also takes the flags of `sparseloco train`"
_STILL_USABLE = "Peers can join all the same. With --repair, running peers are asked to mend it."
_CODE = "model.factory", "inner.optimizer"


@dataclasses.dataclass(frozen=True)
class _Founding(swarm.Settings):
    key: Path | None = None
    """The founder's key file; made if it is missing. Default: ~/.config/sparseloco/key.pem."""
    sharded: bool | None = None
    """Whether a peer's devices share the anchor out. Default: from 16M weights on."""
    clusters: int | None = setting(None, 2, 1024)
    """Found a private swarm for so many clusters of your own. Each gets a key that may seal, and
    the quorum is 1 unless you give it, so that any of them trains on while the others are down."""


@dataclasses.dataclass(frozen=True)
class _Demo:
    peers: int = 3
    """Processes to start."""
    overlap: bool = False
    """Go on training during each exchange."""


def _own_flags(kind: Any, argv: list[str], usage: str, about: str) -> tuple[Any, list[str]]:
    prog = f"sparseloco swarm {usage}"
    return tyro.cli(kind, args=argv, prog=prog, description=about, return_unknown_args=True)


def _train_flags(base: Config, flags: list[str], command: str) -> Config:
    return tyro.cli(Config, default=base, args=flags, prog=f"sparseloco swarm {command}")


def _refuse(config: Config, starts: tuple[str, ...], why: str) -> None:
    if found := [name for name in config.sources if name.startswith(starts)]:
        raise UserError(f"Leave out --{found[0].replace('_', '-')}. {why}")


def _flags_of_join(config: Config) -> list[str]:
    """What `init` was given, and each peer must say for itself."""
    typed, defaults, words = config.sources, dict(flatten(Config())), []
    stored = dict(flatten(config, without=Varies.BY_PEER))
    for name, value in flatten(config):
        if name in stored:
            is_local = name == "data.path" and not all(map(local_paths.is_url, value))
            wanted = is_local or (name in _CODE and named_code.is_name(value))
        elif name.startswith(("log.", "checkpoint.")) or name == "mesh.expert":
            wanted = name in typed or value != defaults[name]
        else:
            wanted = name in typed and not name.startswith(("init", "replicas", "cluster."))
        words += demo.as_flag(name, value) if wanted else []
    return words


def _store(argv: list[str], command: str) -> tuple[str, list[str]]:
    if argv and not argv[0].startswith("-"):
        return argv[0], argv[1:]
    if not {"-h", "--help"} & set(argv):
        raise UserError(f"Name the store first: sparseloco swarm {command} STORE")
    return "", argv


def _init(argv: list[str]) -> None:
    store, argv = _store(argv, "init")
    base, flags = split_source(argv)
    about = f"Starts a swarm. {_TRAIN_FLAGS}, which all peers then follow."
    flags = swarm_steering.with_values(flags, ["score"])
    if any(flag.partition("=")[0] == "--clusters" for flag in flags):
        flags = ["--quorum", "1", *flags]  # A later one wins.
    own, flags = _own_flags(_Founding, flags, "init STORE [PRESET | FILE.toml]", about)
    values = dataclasses.asdict(own)
    key, sharded, clusters = map(values.pop, ("key", "sharded", "clusters"))
    if clusters and clusters > own.slots:
        raise UserError(f"{clusters} clusters need --slots {clusters} or more.")
    config = _train_flags(base, flags, "init")
    if config.mesh.offload:
        _refuse(config, ("mesh.offload",), "Each peer chooses that when it joins.")
    with cluster.leaving_on_failure():
        opened = runs.init(store, config, swarm.Settings(**values), key, sharded)
    if not hosts.is_first():
        return

    def join(key: Path | None, number: int = 1) -> str:
        its = config
        if clusters and (place := config.checkpoint.directory):  # No two may write to one.
            its = updated(
                config, {"checkpoint": {"directory": f"{place.rstrip('/')}/cluster-{number}"}}
            )
        words = [store, *_flags_of_join(its), *(["--key", str(key)] if key else [])]
        founder = opened.log.founder
        return f"  sparseloco swarm join {printable(shlex.join(words))} --founder {founder}"

    print(f"Started a swarm of {opened.log.terms.rounds} rounds. To take part, run:\n{join(key)}")
    if clusters:
        for number, file in enumerate(admit_clusters(store, opened.log.terms.id, clusters, key), 2):
            print(f"Copy the secret key {printable(str(file))} to cluster {number}, and run there:")
            print(join(Path(file.name), number))
        print("Run each on all hosts of its cluster, with --cluster.* as for `train`.")
        return
    print("The others run the same, with files of their own in the place of any that it names.")
    print("Rounds end only while this key's peer runs, or one that you admit with --seals True.")


def _join(argv: list[str]) -> None:
    store, flags = _store(argv, "join")
    about = (
        f"Trains as a peer; the same command resumes. {_TRAIN_FLAGS} that are a peer's own, such "
        "as --out, --data.path, --cluster.* and --log.*."
    )
    options, flags = _own_flags(PeerOptions, flags, "join STORE", about)
    if options.founder is not None:
        options = dataclasses.replace(options, founder=keys.parse_public(options.founder))
    opened = open_store(store, options.founder)
    config = _train_flags(runs.config_of(opened), flags, "join")
    config = dataclasses.replace(config, sources=split_source(flags)[0].sources)
    with cluster.leaving_on_failure():
        signal = runs.join(store, opened, config, options)
    if signal:
        raise SystemExit(128 + signal)


def _demo(argv: list[str]) -> None:
    base, flags = split_source(argv)
    about = f"Runs several peers on this machine, through a directory. {_TRAIN_FLAGS}."
    own, flags = _own_flags(_Demo, flags, "demo [PRESET | FILE.toml]", about)
    steps = base.steps if argv and not argv[0].startswith("-") else 300
    base = dataclasses.replace(base, out="runs/swarm-demo", steps=steps)
    config = _train_flags(base, flags, "demo")
    _refuse(config, demo.UNUSED, "Each of the --peers is one replica, in one process.")
    if signal := demo.run(config, own.peers, own.overlap):
        raise SystemExit(128 + signal)


def keygen(key: Path | None = None) -> None:
    """Prints a public key, to give to the founder. An existing key file is never replaced.

    Args:
        key: The key file. Default: ~/.config/sparseloco/key.pem.
    """
    print(swarm.keygen(key))


def admit(
    store: str,
    public_key: str,
    /,
    name: str | None = None,
    seals: bool | None = None,
    outbox: str | None = None,
    key: Path | None = None,
) -> None:
    """Lets a peer take part. Run it on the founder's machine.

    Args:
        store: The swarm.
        public_key: What `join` or `keygen` printed on the peer's machine; or a file with one
            such key on each line, and perhaps a name after it.
        name: What to call the peer.
        seals: Whether the peer may also decide who counts in a round. A new peer may not.
        outbox: The public address of the peer's own bucket, as `join` printed it; '' for none.
        key: The founder's key file.
    """
    if not os.path.exists(path := os.path.expanduser(public_key)):
        swarm.admit(store, public_key, key=key, name=name, seals=seals, outbox=outbox)
        print("Admitted.")
        return
    if name is not None:
        raise UserError("--name is for one key. In a file, write each name after its key.")
    if outbox is not None:
        raise UserError("--outbox is for one key.")
    names = key_files.public_keys(Path(path))
    admit_all(store, names, key, seals)
    print(f"Admitted {len(names)} peers.")


def revoke(store: str, peer: str, /, key: Path | None = None) -> None:
    """Shuts a peer out. Run it on the founder's machine.

    Args:
        store: The swarm.
        peer: Its name or public key.
        key: The founder's key file.
    """
    swarm.revoke(store, peer, key=key)
    print("Revoked. If the peer has credentials for the store, withdraw those too.")


def verify(
    store: str, /, founder: str | None = None, repair: bool = False, json: bool = False
) -> None:
    """Checks every object against its signature or hash. Exits with 2 if any is damaged.

    Args:
        store: The swarm.
        founder: The public key that must have signed the run.
        repair: Ask running peers to put damaged objects back. Nothing else is written.
        json: Print JSON.
    """
    opened = open_store(store, founder and keys.parse_public(founder))
    if repair:
        require_upgraded(opened, store)
    found = verification.verify(opened)
    if json:
        _print_json(dataclasses.asdict(found))
    else:
        verification.show(found)
    if damaged := list(found.damaged):
        if repair and opened.run(repairs.post_to_all(opened.log, damaged)):
            raise Damaged(damaged, "Any running peer has been asked to mend it. Verify again soon.")
        raise Damaged(damaged, _STILL_USABLE) if found.joinable else Damaged(damaged)


def _print_json(report: dict[str, Any]) -> None:
    print(json.dumps(report, indent=2))


def main(argv: list[str]) -> None:
    command, *rest = argv or ["--help"]
    with_train_flags = {"init": _init, "join": _join, "demo": _demo}
    with_train_flags |= {"amend": swarm_steering.amend, "rollback": swarm_steering.rollback}
    plain: list[Callable[..., None]] = [keygen, admit, revoke, verify]
    plain += [*swarm_views.COMMANDS, swarm_bittensor.bittensor]
    plain += [
        swarm_steering.handover,
        swarm_steering.accept,
        swarm_steering.prune,
        swarm_steering.upgrade,
    ]
    if command in with_train_flags:
        with_train_flags[command](rest)
    elif function := next((f for f in plain if f.__name__ == command), None):
        rest = swarm_steering.with_values(rest, ["seals"])
        tyro.cli(function, args=rest, prog=f"sparseloco swarm {command}")
    elif command in ("-h", "--help"):
        print(USAGE)
    else:
        raise UserError(f"Unknown command {command!r}.\n{USAGE}")
