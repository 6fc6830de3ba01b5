"""A swarm that trains the trainer's Llama: starting it, joining it, and reading its anchor."""

import dataclasses
import logging
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding

from sparseloco_jax import data, hosts, models
from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.data.remote.cache import cache_folder
from sparseloco_jax.errors import UserError
from sparseloco_jax.models import sharding
from sparseloco_jax.settings import Varies, flatten, nested, updated
from sparseloco_jax.swarm.peer import key_files
from sparseloco_jax.swarm.peer.founder import PATIENCE, establish, open_charter
from sparseloco_jax.swarm.peer.homes import InCells
from sparseloco_jax.swarm.peer.transport import DIRECTORY, PeerOptions, Swarm
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.rules import NEVER, Pace
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.state.anchor import Anchor, MethodOf
from sparseloco_jax.swarm.state.journal import DiskSpool
from sparseloco_jax.swarm.state.on_disk import AnchorOnDisk
from sparseloco_jax.swarm.state.sharded import ShardedAnchor
from sparseloco_jax.swarm.state.spread import Spread
from sparseloco_jax.swarm.store import founding
from sparseloco_jax.swarm.store.bucket import Bucket
from sparseloco_jax.swarm.store.charter import RUN, Charter
from sparseloco_jax.swarm.store.depot import Depot
from sparseloco_jax.swarm.store.depots import Depots
from sparseloco_jax.swarm.store.ledger import Ledger
from sparseloco_jax.swarm.store.retries import Store
from sparseloco_jax.training import cluster, loop, origin
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.methods import build_method
from sparseloco_jax.training.storage import folder
from sparseloco_jax.training.transport import Run

_log = logging.getLogger(__name__)


def _shared(config: Config) -> dict[str, Any]:
    return nested(flatten(config, without=Varies.BY_PEER))


def _methods(config: Config) -> MethodOf:
    if build_method(config).every_step:
        raise UserError(
            f"{config.method} exchanges at every step, which is too often for a swarm. Use "
            "--method sparseloco or diloco."
        )
    founding = {"trainer": _shared(config)}
    return lambda day: build_method(_amended(config, founding, day))


def _first_weights(config: Config) -> Any:
    """Born in shards, on all the devices there are."""
    model, mesh = models.build(config.model), Mesh(jax.devices(), (sharding.AXIS,))
    placed = jax.tree.map(
        lambda x: NamedSharding(mesh, sharding.split(x.shape, mesh.size)), model.shapes
    )
    if config.init is None:
        return jax.jit(model.init, out_shardings=placed)(jax.random.key(config.seed))
    return origin.first_weights(config, placed)


def _amended(config: Config, founding: dict[str, Any], day: dict[str, Any]) -> Config:
    """A peer's own settings, with what amendments have changed since the founding."""
    before, now = (
        dict(flatten(Config.from_stored(values["trainer"]), without=Varies.BY_PEER))
        for values in (founding, day)
    )
    return updated(config, nested(item for item in now.items() if item[1] != before[item[0]]))


def resolved(config: Config) -> Config:
    """With nothing left unset. A run that happens to lie in `out` has no say in that."""
    if config.branch or config.branch_round:
        raise UserError("A swarm cannot be a branch. To start from a run's weights, use --init.")
    return origin.resolved(config)


def init(
    url: str,
    config: Config,
    settings: Settings,
    key: Path | None = None,
    sharded: bool | None = None,
) -> Charter:
    """Checks the config and the data, and writes the swarm and its first anchor."""
    cluster.join(config.cluster)
    config = resolved(dataclasses.replace(config, checkpoint=Config().checkpoint))
    model, methods = models.build(config.model), _methods(config)
    corpus = data.open_corpus(config.data)
    corpus.check_model(model.vocab_size, pretrained=origin.tokenizer_of(config))
    try:
        data.replica_sequences(corpus, config.data, seed=0, replica=0, replicas=settings.slots)
    except UserError as error:
        raise UserError(f"{error} In a swarm, that number is --slots.") from None
    if "://" in url or Path(url).expanduser().exists():  # Before the weights are loaded.
        founding.require_empty(Store(Bucket(url, make=True), patience=PATIENCE))
    if hosts.is_first():
        key_files.load(key, make=True)

    step_tokens = config.data.batch_size * config.data.sequence_length
    if (epochs := config.steps * step_tokens * settings.slots / corpus.train_tokens) > 1.5:
        _log.warning(
            f"The data is cut into {settings.slots} slots, so each peer will read its part "
            f"{epochs:.1f} times. If fewer peers will ever join, lower --slots."
        )
    establish(
        url,
        key,
        _first_weights(config),
        methods,
        {"trainer": _shared(config), "corpus": corpus.fingerprint},
        settings,
        sharded,
        over=config.outer.over,
        rounds=Pace(config.steps, config.sync_every).rounds_from(0, config.fragments),
        fragments=config.fragments,
        round_tokens=config.sync_every * step_tokens,
        files=corpus.tokenizer.files(),
    )
    return open_charter(url)


def config_of(charter: Charter) -> Config:
    """The founder's settings, for one peer."""
    if "trainer" not in charter.terms.config:
        raise UserError(
            "This swarm was made by sparseloco_jax.swarm.create, for a training loop of its "
            "founder's own. Join it with that program."
        )
    values = charter.terms.config["trainer"]
    if not isinstance(values, dict):
        raise UserError(f"The swarm's {RUN} holds no table of settings.")
    own = {"replicas": 1, "out": f"runs/swarm-{charter.terms.id[:8]}"}
    try:
        # Through `_shared` again, or a founder could choose where a peer writes.
        return Config.from_dict(_shared(Config.from_stored(values)) | own)
    except UserError as error:
        raise UserError(f"The swarm was made by another release. Install that. {error}") from None


def _for_peer(charter: Charter, config: Config) -> Config:
    """With the swarm's tokenizer. Refuses the flags that the founder does not leave to peers."""
    founders, rules = config_of(charter), charter.history.period(NEVER).settings
    ours, mixture = config.data, ("weights", "reweight", "names")
    if rules.own_data and len(ours.path) != len(ours.weights) and ours.path != founders.data.path:
        ours = updated(ours, dict.fromkeys(mixture, ()))
    free = [*mixture, "validation_fraction"] * rules.own_data + [
        "batch_size"
    ] * rules.own_batch_size
    allowed = updated(founders.data, {name: getattr(ours, name) for name in free})
    config = dataclasses.replace(config, data=ours)
    expected = dataclasses.replace(
        founders, data=allowed, inner=updated(founders.inner, {"accumulate": 1})
    )
    if found := config.differences(expected):
        raise UserError(
            f"The swarm trains a different run: {'; '.join(found)}. Leave those flags out."
        )
    # Otherwise the data's fingerprint vouches for its tokens.
    if (stored := stored_tokenizer(charter)) and (rules.own_data or ours.tokenizer != "bytes"):
        if ours.tokenizer == founders.data.tokenizer:
            return updated(config, {"data": {"tokenizer": stored}})
        given, theirs = (data.load_tokenizer(name, ours.rules) for name in (ours.tokenizer, stored))
        if not given.agrees_with(theirs):
            raise UserError("--data.tokenizer is not the swarm's tokenizer. Leave that flag out.")
    return config


def join(url: str, charter: Charter, config: Config, options: PeerOptions) -> int:
    """Trains as a peer. Gives 0 when the swarm has finished, or the signal that stopped it."""
    config, founding = _for_peer(charter, config), charter.terms.config
    if config.replicas != 1 or config.mesh.offload:
        raise UserError(
            "A peer is one replica over all of its devices. Leave out --replicas and "
            "--mesh.offload."
        )

    def is_own(corpus: data.Corpus) -> bool:
        own = corpus.fingerprint != founding.get("corpus")
        if own and not charter.history.period(NEVER).settings.own_data:
            source = ", ".join(config_of(charter).data.path) or "their Python's standard library"
            raise UserError(
                f"This peer's data is not the founder's, which is {source}. Give --data.path a "
                "copy of it."
            )
        return own

    out = Path(config.out).expanduser()
    if not (out / DIRECTORY).exists():
        if (out / folder.METRICS).exists():
            raise UserError(f"{out} holds a run that is not a swarm's. Choose another --out.")
        # Ahead of the loop, which would tie --out to the wrong data. Hosts must first meet there.
        if config.cluster.processes is None:
            is_own(data.open_corpus(config.data))

    def connect(run: Run) -> Swarm:
        own_data = is_own(run.corpus)

        def of_the_day(day: dict[str, Any]) -> Config:
            if own_data:  # The founder's mixture is of other corpora.
                day = day | {"trainer": day["trainer"] | {"data": founding["trainer"]["data"]}}
            return _amended(run.config, founding, day)

        pinned = dataclasses.replace(options, founder=charter.first_founder)
        return Swarm(run, url, of_the_day, pinned, own_data=own_data)

    return loop.train(config, connect)


def stored_tokenizer(charter: Charter) -> str | None:
    """A local copy of the founder's tokenizer. None for a swarm that stored only its name."""
    if not (hashes := charter.file_hashes):
        return None
    place = cache_folder() / "swarm-tokenizers" / records.root(map("".join, sorted(hashes.items())))
    place.mkdir(parents=True, exist_ok=True)
    for name, hash in hashes.items():
        if not (place / name).is_file() or records.sha256((place / name).read_bytes()) != hash:
            write_atomically(place / name, charter.file(name))
    return str(place)


class Stored(NamedTuple):
    """A swarm's model."""

    config: Config
    params: Any
    round: int
    tokenizer: str | None
    corpus: str | None
    """The fingerprint of the founder's data."""


def _in_shards(model: models.Model) -> Any:
    mesh = Mesh(jax.local_devices(), (sharding.AXIS,))
    return jax.tree.map(
        lambda x, spec: x.update(sharding=NamedSharding(mesh, spec)),
        model.shapes,
        model.specs(mesh.size),
    )


def load_anchor(url: str, round: int | None = None, scratch: Path | None = None) -> Stored:
    """As it was before `round`, or the newest. It needs no key.

    A sharded swarm's anchor is shared out among this host's devices, or kept on the disk of the
    folder `scratch`.
    """
    charter = Charter(Store(Bucket(url), say=_log.warning, patience=PATIENCE), writes=False)
    config = config_of(charter)
    model, chains = models.build(config.model), (_methods(config), {"trainer": _shared(config)})
    anchor: Anchor | ShardedAnchor
    if not charter.terms.layout:
        anchor = Anchor(model.shapes, *chains)
    elif scratch:
        anchor = AnchorOnDisk(model.shapes, *chains, scratch)
    else:
        anchor = ShardedAnchor(shapes := _in_shards(model), *chains, Spread.of(shapes))
    with tempfile.TemporaryDirectory(prefix="sparseloco-") as spool:
        depot = Depot(charter.store, anchor, DiskSpool(Path(spool, "downloads")))
        ledger = Ledger(charter, Depots(depot), None)
        if round is None:
            ledger.reload()
        else:
            ledger.go_to(round)
    if isinstance(anchor, Anchor | AnchorOnDisk):
        params = anchor.params
    else:
        params = InCells(anchor, shapes).anchor().whole
    tokenizer, corpus = stored_tokenizer(charter), charter.terms.config.get("corpus")
    return Stored(config, params, ledger.agreement.round, tokenizer, corpus)
