"""Several peers on this machine, as real processes that share a directory."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

from sparseloco_jax.errors import RunFailed, UserError
from sparseloco_jax.swarm.peer import key_files, runs
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.store.bucket import Bucket
from sparseloco_jax.swarm.store.charter import RUN, Charter
from sparseloco_jax.swarm.store.retries import Store
from sparseloco_jax.swarm.views import status
from sparseloco_jax.training import origin
from sparseloco_jax.training.config import Config

_JOIN = [sys.executable, "-c", "from sparseloco_jax.cli import main; main()", "swarm", "join"]


def _prepare(config: Config, peers: int) -> Charter:
    out = Path(config.out)
    store, keys = out / "store", [out / "keys" / f"peer-{n}.pem" for n in range(peers)]
    if not (store / RUN).exists():
        if out.exists() and not (out / "keys").is_dir() and (out.is_file() or any(out.iterdir())):
            raise UserError(f"{out} holds other files, and no demo. Choose another --out.")
        # The peers share cores, so none is hurried, and the result does not depend on the load.
        settings = Settings(quorum=peers, grace=600, cap=peers, slots=peers)
        runs.init(str(store), config, settings, keys[0])
    charter = Charter(Store(Bucket(str(store))))
    found = config.differences(runs.config_of(charter))
    if found or charter.terms.settings.slots != peers:
        cause = "; ".join(found) or f"it has {charter.terms.settings.slots} peers"
        raise UserError(f"{out} holds another demo: {cause}. Choose another --out.")
    for key in keys:
        charter.admit(key_files.load(keys[0]), key_files.load(key, make=True).public, key.stem)
    return charter


def demo(config: Config, peers: int, overlap: bool) -> None:
    """Shows the first peer's progress, and the swarm's status at the end. It resumes."""
    if not 1 <= peers <= 64:
        raise UserError(f"--peers must be from 1 to 64, not {peers}.")
    config = origin.resolved(config)
    charter, out = _prepare(config, peers), Path(config.out)
    print(f"Starting {peers} peers. Watch them with: sparseloco swarm status {out / 'store'}")
    sys.stdout.flush()
    with contextlib.ExitStack() as stack:
        processes = []
        for n in range(peers):
            name = f"peer-{n}"
            command = [*_JOIN, str(out / "store"), f"--key={out / 'keys' / name}.pem"]
            command += [f"--out={out / name}", *["--overlap"] * overlap]
            command += [f"--log.sample-tokens={0 if n else config.log.sample_tokens}"]
            log = stack.enter_context((out / f"{name}.log").open("ab")) if n else None
            processes.append(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)))
            stack.callback(processes[-1].terminate)
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.2)
        for n, code in enumerate(codes):
            if code:
                where = f"; see {out / f'peer-{n}.log'}" if n else ""
                raise RunFailed(f"Peer {n} ended with status {code}{where}.")
    status.show(status.report(charter))
