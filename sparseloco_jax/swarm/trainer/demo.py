"""Several peers on this machine, as real processes that share a directory."""

import contextlib
import dataclasses
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import jax

from sparseloco_jax.errors import RunFailed, UserError, printable
from sparseloco_jax.settings import flatten
from sparseloco_jax.swarm import key_files
from sparseloco_jax.swarm.opening import open_store
from sparseloco_jax.swarm.protocol import membership
from sparseloco_jax.swarm.protocol.log import RUN
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.store.store import Store
from sparseloco_jax.swarm.trainer import runs
from sparseloco_jax.swarm.views import status
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.signals import stop_requests

UNUSED = ("replicas", "cluster.", "mesh.offload")
"""The settings that mean nothing here."""
_JOIN = [sys.executable, "-c", "from sparseloco_jax.cli import main; main()", "swarm", "join"]


def _prepare(config: Config, peers: int) -> Store:
    out = Path(config.out)
    place, keys = out / "store", [out / "keys" / f"peer-{n}.pem" for n in range(peers)]
    if not (place / RUN).exists():
        if out.exists() and not (out / "keys").is_dir() and (out.is_file() or any(out.iterdir())):
            raise UserError(f"{out} holds other files, and no demo. Choose another --out.")
        # The peers share cores, so none is hurried, and the result does not depend on the load.
        settings = Settings(quorum=peers, grace=600, cap=peers, slots=peers)
        runs.init(str(place), config, settings, keys[0])
    store = open_store(place, writes=True)
    stored = runs.config_of(store)
    found = dataclasses.replace(config, init=None, frozen_hash=stored.frozen_hash).differences(
        stored
    )
    if found or store.log.terms.settings.slots != peers:
        cause = "; ".join(found) or f"it has {store.log.terms.settings.slots} peers"
        raise UserError(f"{out} holds another demo: {cause}. Choose another --out.")
    names = {key_files.load(key, make=True).public: key.stem for key in keys}
    store.run(membership.admit(store.log, key_files.load(keys[0]), names, seals=True))
    return store


def as_flag(name: str, value: Any) -> list[str]:
    section, dot, field = name.replace("_", "-").rpartition(".")
    if isinstance(value, bool):
        return [f"--{section}{dot}{'no-' * (not value)}{field}"]
    flag = f"--{section}{dot}{field}"
    return [flag, *map(str, value)] if isinstance(value, tuple) else [f"{flag}={value}"]


def _flags(config: Config, stored: Config, peer: int) -> list[str]:
    """All that the peer would not get from the store."""
    values, name = dict(flatten(config)), f"peer-{peer}"
    values |= {"out": str(Path(config.out, name)), "init": None, "frozen_hash": stored.frozen_hash}
    if config.checkpoint.directory:
        values["checkpoint.directory"] = f"{config.checkpoint.directory}/{name}"
    if peer:
        values["log.sample_tokens"] = 0
    differing = (n for n, value in flatten(stored) if values[n] != value or n == "data.path")
    return [word for n in differing if not n.startswith(UNUSED) for word in as_flag(n, values[n])]


def run(config: Config, peers: int, overlap: bool) -> int:
    """Shows the first peer's progress, and the swarm's status at the end. It resumes.

    Gives 0, or the signal that stopped it.
    """
    if not 1 <= peers <= 64:
        raise UserError(f"--peers must be from 1 to 64, not {peers}.")
    # The first process to start on an accelerator takes all of a TPU, or most of a GPU's memory.
    jax.config.update("jax_platforms", "cpu")
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    if ((out := Path(config.out).expanduser()) / "store" / RUN).exists():
        config = config.inheriting(runs.config_of(open_store(out / "store")))
    config = runs.resolved(config)
    store = _prepare(config, peers)
    shown = printable(shlex.quote(str(out / "store")))
    print(f"Starting {peers} peers on the CPU. Watch them with: sparseloco swarm status {shown}")
    sys.stdout.flush()
    with contextlib.ExitStack() as stack:
        signal, processes = stack.enter_context(stop_requests()), []
        for n in range(peers):
            name = f"peer-{n}"
            command = [*_JOIN, str(out / "store"), f"--key={out / 'keys' / name}.pem"]
            command.append(f"--founder={store.log.terms.founder}")
            command += [*["--overlap"] * overlap, *_flags(config, runs.config_of(store), n)]
            log = stack.enter_context((out / f"{name}.log").open("ab")) if n else None
            process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
            processes.append(stack.enter_context(process))
            stack.callback(processes[-1].terminate)
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            if signal():
                break
            time.sleep(0.2)
        if signal():
            return signal()
        for n, code in enumerate(codes):
            if code:
                where = f"; see {out / f'peer-{n}.log'}" if n else ""
                raise RunFailed(f"Peer {n} ended with status {code}{where}.")
    status.show(status.report(store))
    return 0
