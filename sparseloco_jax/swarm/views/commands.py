"""The commands with which a peer gets into a swarm."""

import os
import shlex
from typing import Any

from sparseloco_jax.errors import printable
from sparseloco_jax.swarm.protocol.log import Log


def absolute(url: str) -> str:
    """A store's name that holds in any working directory. Not for a file that may be passed on."""
    return url if "://" in url else os.path.abspath(os.path.expanduser(url))


def _needs_files(trainer: Any) -> bool:
    """The store holds no local path, and may hold anything that its founder has signed."""
    try:
        return any("://" not in path for path in trainer["data"]["path"])
    except (KeyError, TypeError):
        return False


def for_joining(log: Log, url: str) -> list[tuple[str, str]]:
    """Each with its purpose. Words in capitals are the reader's to fill in."""
    url = printable(url, keep="")
    store, public = shlex.quote(url), url.startswith(("http://", "https://"))
    admit = f"sparseloco swarm admit {'WRITABLE_STORE' if public else store} PUBLIC_KEY --name NAME"
    if "trainer" not in log.terms.config:
        join = f"swarm.Exchange({url!r}, params, directory=DIRECTORY, founder={log.founder!r}"
        friend, stranger = f"{join})", f"{join}, outbox=ITS_BUCKET)"
    else:
        files = " --data.path YOUR_COPY" * _needs_files(log.terms.config["trainer"])
        friend = f"sparseloco swarm join {store}{files} --founder {log.founder}"
        stranger = f"{friend} --outbox ITS_BUCKET"
    found = [
        ("A peer that may write to the store joins with", friend),
        ("A peer with an outbox joins with", stranger),
        ("The founder admits it with the command that the peer prints", admit),
    ]
    return found[public:]
