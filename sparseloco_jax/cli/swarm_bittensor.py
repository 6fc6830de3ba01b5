"""`sparseloco swarm bittensor`."""

import logging
import time
from pathlib import Path
from typing import Any

from sparseloco_jax.errors import RunFailed, UserError, printable
from sparseloco_jax.swarm import key_files
from sparseloco_jax.swarm.opening import open_store
from sparseloco_jax.swarm.protocol.rules import NEVER
from sparseloco_jax.swarm.store import public

_EVERY = 60
_log = logging.getLogger(__name__)


def _wallet(bt: Any, name: str, folder: Path | None) -> Any:
    try:
        wallet = bt.Wallet(name, **({"path": str(folder)} if folder else {}))
        wallet.hotkey  # noqa: B018  It is read now, before any connection.
    except (OSError, ValueError, bt.sp_core.KeyfileError) as error:
        raise UserError(f"Cannot open the hotkey of --wallet {name}: {error}") from None
    return wallet


def bittensor(
    store: str,
    /,
    netuid: int,
    outbox: str | None = None,
    wallet: str = "default/default",
    wallet_path: Path | None = None,
    network: str = "finney",
    key: Path | None = None,
    weights_only: bool = False,
    every: int | None = None,
    once: bool = False,
    dry_run: bool = False,
) -> None:
    """Admits a subnet's members and sets its weights from their ratings, until Ctrl-C.

    With --outbox it is a contributor's command instead, which commits its swarm key and outbox.

    Args:
        store: The swarm.
        netuid: The subnet.
        outbox: The public address of this contributor's outbox.
        wallet: WALLET/HOTKEY, registered on the subnet. The coldkey is never opened.
        wallet_path: The folder of wallets. Default: ~/.bittensor/wallets.
        network: finney, test, local, or a ws:// or wss:// address.
        key: The swarm key's file: the founder's, or with --outbox the contributor's.
        weights_only: Admit and revoke nobody, as a validator that is not the founder.
        every: Seconds between passes. Default: 60.
        once: Make one pass.
        dry_run: Say what one pass would do, and write neither to the chain nor to the store.
    """
    if not 1 <= netuid < 2**16:
        raise UserError(f"--netuid must be from 1 to 65535, not {netuid}.")
    if outbox is not None and (weights_only or once or every is not None):
        raise UserError("--outbox commits once, and takes no --weights-only, --once or --every.")
    if every is not None and (once or dry_run or not 1 <= every <= 86400):
        raise UserError("--every takes 1 to 86400 seconds, and neither --once nor --dry-run.")
    if weights_only and key:
        raise UserError("--weights-only needs no --key.")
    from sparseloco_jax.swarm.bittensor import Subnet, Validator, bt  # It needs its own extra.

    opened = open_store(store, writes=outbox is None and not weights_only and not dry_run)
    if outbox is not None:
        outbox = public.checked(outbox, opened.log.history.period(NEVER).settings.private_outboxes)
    elif not weights_only:
        opened.run(opened.log.require_founder(key_files.load(key)))
    try:
        client = bt.SyncClient(network)
    except ValueError as error:
        raise UserError(f"--network: {error}") from None
    subnet = Subnet(client, netuid, _wallet(bt, wallet, wallet_path))
    validator, failures = Validator(store, subnet, key, dry_run=dry_run), bt.BittensorError

    def one_pass() -> int:
        if not weights_only:
            opened.run(opened.log.require_founder(key_files.load(key)))
            validator.follow_members(opened.log.founder)
        return validator.pay()

    try:
        if outbox is not None:
            signer = key_files.load(key, make=not dry_run)
            print(printable(subnet.commit(signer, outbox, dry_run=dry_run)))
        elif once or dry_run:
            if wait := one_pass():
                _log.info(f"The next weights are due in {wait} blocks.")
        else:
            subnet.commitments()  # What is wrong at the start is the user's to mend.
            _log.info(f"Following subnet {netuid} until Ctrl-C.")
            while True:
                try:
                    one_pass()
                except (failures, UserError, OSError) as error:
                    _log.warning(f"This pass failed, and will be tried again. {error}")
                time.sleep(every or _EVERY)
    except failures as error:
        advice = getattr(error, "description", None) or ""
        raise RunFailed(f"The chain refused, or does not answer: {error} {advice}") from None
    finally:
        client.close()
