"""A contributor's own bucket: where it writes, with which keys, and where others read it."""

import os
import secrets
import urllib.parse
from pathlib import Path
from typing import Any

from sparseloco_jax import buckets
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import outboxes
from sparseloco_jax.swarm.protocol.actions import Outbox
from sparseloco_jax.swarm.protocol.records import Invalid
from sparseloco_jax.swarm.protocol.rules import NEVER
from sparseloco_jax.swarm.store import public
from sparseloco_jax.swarm.store.bucket import Bucket
from sparseloco_jax.swarm.store.store import Store

_OWN = "OUTBOX_AWS_"
_NAMES = "ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "REGION", "ENDPOINT_URL"


def _own_options(url: str) -> dict[str, Any]:
    """If any of these is set, nothing of the store's is used."""
    key, secret, token, region, endpoint = given = [os.environ.get(_OWN + n) for n in _NAMES]
    if not any(given):
        return {}
    if not (key and secret and url.startswith("s3")):
        raise UserError(
            f"{_OWN}* are for an outbox on S3, and need {_OWN}{_NAMES[0]} and {_OWN}{_NAMES[1]}."
        )
    keys = {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": None}
    region = region or "us-east-1"
    endpoint = endpoint or f"https://s3.{region}.amazonaws.com"
    return {"credential_provider": lambda: keys, "region": region, "endpoint": endpoint}


def _usual_address(url: str, options: dict[str, Any]) -> str:
    scheme, _, place = url.partition("://") if "://" in url else ("", "", url)
    if scheme in ("", "file"):
        return str(Path(urllib.parse.unquote(place) if scheme else place).expanduser().absolute())
    if scheme == "gs":
        return f"https://storage.googleapis.com/{urllib.parse.quote(place)}"
    if not scheme.startswith("s3"):
        raise UserError("Give --outbox-public, the address at which anyone can read this outbox.")
    config = buckets.open_bucket(url, "swarm", **options).config
    at_amazon = f"https://s3.{config.get('region', 'us-east-1')}.amazonaws.com"
    return f"{config.get('endpoint', at_amazon).rstrip('/')}/{urllib.parse.quote(place)}"


def attach(store: Store, url: str, address: str | None, peer: str, *, probe: bool) -> str:
    """From now on this peer writes to the outbox at `url` alone. Gives its public address."""
    folder, options = outboxes.folder(store.log.terms.id, peer), _own_options(url)
    private = store.log.history.period(NEVER).settings.private_outboxes
    address = public.checked(address or _usual_address(url, options), private)
    backend = Bucket(f"{url.rstrip('/')}/{folder}", make=True, **options)
    store.outbox, store.may_delete = Store(backend, store.clock, store.say, 20), False
    for _ in range(2 * probe):  # The second time shows a cache.
        store.post("probe", written := secrets.token_hex().encode())
        try:
            found = store.collect(Outbox(address, folder, 20, private), "probe", len(written))
        except Invalid as error:  # This machine's own way there may differ from the sealers'.
            store.say(f"The outbox at {address} could not be read from here: {error}.")
            break
        if found != written:
            raise UserError(
                f"What was written to {url} cannot be read at {address}. Let anyone read it there, "
                "with no cache in between, or give --outbox-public. On S3, `sparseloco swarm "
                "policy OUTBOX public` prints the bucket's policy."
            )
    store.outbox.patience = store.patience
    return address
