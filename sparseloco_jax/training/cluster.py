"""Starting several processes as one run."""

import contextlib
import logging
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator

import jax

from sparseloco_jax import hosts
from sparseloco_jax.errors import RunFailed, UserError
from sparseloco_jax.settings import Varies
from sparseloco_jax.training import schedulers
from sparseloco_jax.training.config import ClusterConfig, Config

_PATIENCE = 20


def join(cluster: ClusterConfig) -> None:
    """Connects to the other hosts, if there are any. Call it before anything uses a device."""
    given = cluster.coordinator, cluster.processes, cluster.process_id
    explicit = None not in given
    if jax.distributed.is_initialized():
        return
    if not explicit and not schedulers.has_other_hosts():
        if given != (None, None, None):
            raise UserError(
                "Give cluster.coordinator, cluster.processes and cluster.process_id together."
            )
        return
    if cluster.coordinator is not None and not re.fullmatch(r".+:\d{1,5}", cluster.coordinator):
        raise UserError(f"cluster.coordinator must be HOST:PORT, not {cluster.coordinator!r}.")
    if explicit and (cluster.process_id or 0) >= (cluster.processes or 1):
        raise UserError("cluster.process_id counts from 0, and must be below cluster.processes.")
    # The loop handles SIGTERM itself.
    jax.config.update("jax_enable_preemption_service", False)
    loopback = (cluster.coordinator or "").startswith(("127.", "localhost:"))
    jax.distributed.initialize(
        *given,
        local_device_ids=schedulers.slurm_gpus(),
        cluster_detection_method="deactivate" if explicit else None,
        heartbeat_timeout_seconds=cluster.heartbeat_seconds,
        coordinator_bind_address=cluster.coordinator if loopback else None,
    )
    if not hosts.is_first():
        logging.getLogger("sparseloco_jax").setLevel(logging.ERROR)


def check_alike(config: Config, fingerprint: str) -> None:
    """Refuses to train unless all hosts have the same settings, data and JAX."""
    mine = {"config": config.to_dict(), "data": fingerprint, "JAX": jax.__version__}
    first, *others = hosts.from_all(mine)
    for host, other in enumerate(others, 1):
        reference = Config.from_dict(first["config"])
        if config.checkpoint.directory:  # Then only the first host uses its `out`.
            other["config"]["out"] = reference.out
        found = reference.differences(Config.from_dict(other["config"]), Varies.BY_HOST)
        found += [f"the {name} differs" for name in ("data", "JAX") if first[name] != other[name]]
        if found:
            raise UserError(
                f"Host {host} (there) was started unlike host 0 (here): {'; '.join(found)}. "
                "Start every host with the same command."
            )


@contextlib.contextmanager
def leaving_on_failure() -> Iterator[None]:
    """Ends the process soon on an error that other hosts may not share.

    An orderly exit would wait for hosts that are gone, or that wait in a collective.
    """
    try:
        yield
    except (UserError, RunFailed) as error:
        if jax.distributed.is_initialized():  # Most are shared, and all hosts then leave in order.
            timer = threading.Timer(_PATIENCE, os._exit, [2 if isinstance(error, UserError) else 1])
            timer.daemon = True
            timer.start()
        raise
    except Exception as error:
        if not jax.distributed.is_initialized():
            raise
        cause = str(error).partition("\n")[0][:300]
        if not re.search("gloo|nccl|barrier|heartbeat|unavailable", cause, re.IGNORECASE):
            traceback.print_exc()
        print(
            f"Error: this host or another has failed ({cause}). Start all hosts again to resume "
            "from the last checkpoint.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)
