"""A swarm that runs the trainer: starting it, joining it, and reading its anchor."""

import dataclasses
import logging
import math
import re
import shlex
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding

from sparseloco_jax import data, hosts
from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.data.remote.cache import cache_folder
from sparseloco_jax.data.sequences import Stream
from sparseloco_jax.errors import Diverged, UserError
from sparseloco_jax.legacy.swarm import buckets, upgrading
from sparseloco_jax.models import sharding
from sparseloco_jax.models.hugging_face.source import source_files
from sparseloco_jax.models.trainable import Trainable, on_mesh
from sparseloco_jax.settings import Varies, flatten, nested, updated
from sparseloco_jax.swarm import founder, key_files, opening
from sparseloco_jax.swarm.anchor.anchor import MethodOf
from sparseloco_jax.swarm.opening import PATIENCE, open_store
from sparseloco_jax.swarm.protocol import evidence, records
from sparseloco_jax.swarm.protocol.log import RUN
from sparseloco_jax.swarm.protocol.rules import NEVER, Pace
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.store.bucket import Bucket
from sparseloco_jax.swarm.store.store import Store
from sparseloco_jax.swarm.trainer import batches, frozen, local_paths
from sparseloco_jax.swarm.trainer.offload import more_copies
from sparseloco_jax.swarm.trainer.transport import DIRECTORY, PeerOptions, Swarm
from sparseloco_jax.training import cluster, lineage, loop, origin
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.methods import build_method, with_defaults
from sparseloco_jax.training.storage import folder
from sparseloco_jax.training.transport import Run
from sparseloco_jax.training.weights import first_weights, whole_model

_PLACES = "data.path", "data.tokenizer"
_log = logging.getLogger(__name__)


def _shared(config: Config) -> dict[str, Any]:
    return nested(flatten(config, without=Varies.BY_PEER))


def _methods(config: Config, founding: dict[str, Any]) -> MethodOf:
    return lambda day: build_method(_amended(config, founding, day))


def _first_anchor(url: str, config: Config) -> tuple[Config, Any]:
    """Born in shards, on all the devices there are. What is frozen goes to the store."""
    model, mesh = config.trainable, Mesh(jax.devices(), (sharding.FSDP,))
    weights = first_weights(config, mesh)
    if model.frozen_shapes is None:
        return config, weights
    store = Store(Bucket(url, make=True), patience=PATIENCE)
    config = frozen.upload(store, config, model.frozen_of(weights))
    placed = on_mesh(mesh, model.specs(sharding.Ways.of(mesh)))
    return config, jax.jit(model.trained_of, out_shardings=placed)(weights, config.seed)


def _amended(config: Config, founding: dict[str, Any], day: dict[str, Any]) -> Config:
    """A peer's own settings, with what amendments have changed since the founding."""
    before, now = (
        dict(flatten(Config.from_stored(values["trainer"]), without=Varies.BY_PEER))
        for values in (founding, day)
    )
    # No amendment may lead a peer to other files than those that it has agreed to read.
    changed = (x for x in now.items() if x[1] != before[x[0]] and x[0] not in _PLACES)
    return updated(config, nested(changed))


def resolved(config: Config) -> Config:
    """With nothing left unset. A run that happens to lie in `out` has no say in that."""
    if config.branch or config.branch_round:
        raise UserError("A swarm cannot be a branch. To start from a run's weights, use --init.")
    if config.method in ("ddp", "demo"):
        raise UserError(
            f"{config.method} exchanges at every step, which is too often for a swarm. Use "
            "--method sparseloco or diloco."
        )
    return origin.resolved(config)


def init(
    url: str,
    config: Config,
    settings: Settings,
    key: Path | None = None,
    sharded: bool | None = None,
) -> Store:
    """Checks the config and the data, and writes the swarm and its first anchor."""
    cluster.join(config.cluster)
    config = resolved(dataclasses.replace(config, checkpoint=Config().checkpoint))
    model, methods = config.trainable, _methods(config, {"trainer": _shared(config)})
    corpus = lineage.opened(config)
    corpus.check_model(model.vocab_size, pretrained=(source := origin.tokenizer_of(config)))
    files = corpus.tokenizer.files() | (source_files(source) if source else {})
    Stream(corpus, config.data, seed=0, replica=0, replicas=1)  # It refuses too little data.
    if "://" in url or Path(url).expanduser().exists():  # Before the weights are loaded.
        founder.require_empty(Store(Bucket(url, make=True), patience=PATIENCE))
    if hosts.is_first():
        key_files.load(key, make=True)

    step_tokens = config.data.batch_size * config.data.sequence_length
    _tell_of_repeats(config.steps * step_tokens / corpus.train_tokens, settings)
    config, anchor = _first_anchor(url, config)
    founder.establish(
        url,
        key,
        anchor,
        methods,
        {"trainer": _shared(local_paths.hidden(config)), "corpus": corpus.fingerprint},
        settings,
        sharded,
        over=config.outer.over,
        rounds=Pace(config.steps, config.sync_every).rounds_from(0, config.fragments),
        fragments=config.fragments,
        round_tokens=config.sync_every * step_tokens,
        portions=batches.portions(corpus, config, settings.slots),
        files=local_paths.hidden_in(files) | lineage.for_peers(corpus),
    )
    store = open_store(url)
    local_paths.remember(store.log.terms, config.data.path)
    return store


def _tell_of_repeats(share: float, settings: Settings) -> None:
    """`share` is how much one peer reads in the whole run, in units of the data."""
    peers = max(math.floor(1 / share) + 1, settings.quorum)
    if peers <= min(settings.slots, settings.cap):
        _log.log(
            logging.WARNING if peers == settings.quorum else logging.INFO,
            f"The data will repeat with {peers} or more peers. They read all of it before they "
            f"repeat any, and {peers} read it {peers * share:.2f} times. To avoid that, give more "
            "data or fewer --steps.",
        )


def config_of(store: Store) -> Config:
    """The founder's settings, for one peer. Only `join` decides which files that one reads."""
    if "trainer" not in store.log.terms.config:
        raise UserError(
            "This swarm was made by sparseloco_jax.swarm.create, for a training loop of its "
            "founder's own. Join it with that program."
        )
    values = store.log.terms.config["trainer"]
    if not isinstance(values, dict):
        raise UserError(f"The swarm's {RUN} holds no table of settings.")
    own = {"replicas": 1, "out": f"runs/swarm-{store.log.terms.id[:8]}"}
    try:
        # Through `_shared` again, or a founder could choose where a peer writes.
        config = Config.from_dict(_shared(Config.from_stored(values)) | own)
    except UserError as error:
        raise UserError(f"The swarm was made by another release. Install that. {error}") from None
    return updated(
        config, {"data": {"path": local_paths.remembered(store.log.terms) or config.data.path}}
    )


def _data_of_peer(store: Store, config: Config) -> tuple[str, ...]:
    """For a peer that names none. A local path in the store is never opened."""
    theirs = Config.from_stored(store.log.terms.config["trainer"]).data.path
    if all(map(local_paths.is_url, theirs)):
        return theirs
    if resumed := folder.started_run(config.out):
        return resumed.data.path
    own_data = store.log.history.period(NEVER).settings.own_data
    if not own_data and (remembered := local_paths.remembered(store.log.terms)):
        return remembered
    raise UserError(
        "The swarm's data lies on its founder's machine. Give --data.path a copy of it"
        + (", or data of your own that you are willing to train on in public." if own_data else ".")
    )


def _tokenizer_of_peer(store: Store, config: Config) -> str:
    name, stored = config.data.tokenizer, stored_tokenizer(store)
    if name == "bytes" and not (stored and store.log.history.period(NEVER).settings.own_data):
        return name  # The data's fingerprint vouches for its tokens.
    if "data.tokenizer" in config.sources:
        if stored and not data.load_tokenizer(name).agrees_with(data.load_tokenizer(stored)):
            raise UserError("--data.tokenizer is not the swarm's tokenizer. Leave that flag out.")
        return name
    if not stored and not folder.started_run(config.out):
        raise UserError(
            f"The swarm holds only its tokenizer's name, {name!r:.200}. Give that, or a copy, "
            "with --data.tokenizer."
        )
    return stored or str(Path(config.out, "tokenizer"))


def _for_peer(store: Store, config: Config) -> Config:
    """With its data and tokenizer. Refuses the flags that the founder does not leave to peers."""
    founders, today = config_of(store), store.log.history.period(NEVER)
    rules, mixture = today.settings, ["data.weights", "data.reweight", "data.names"]
    given = config.sources
    free = [*mixture, "data.validation_fraction"] * rules.own_data
    free += ["data.batch_size"] * rules.own_batch_size
    ours, first = dict(flatten(config)), dict(flatten(founders))
    now = dict(flatten(_amended(founders, store.log.terms.config, today.config)))
    fixed = [name for name, _ in flatten(founders, without=Varies.ON_RESUME) if name not in free]
    if found := [n for n in fixed if ours[n] != (now if n in given else first)[n]]:
        causes = "; ".join(f"{n} is {now[n]!r} there and {ours[n]!r} here" for n in found)
        raise UserError(f"The swarm trains a different run: {causes}. Leave those flags out.")
    if config.replicas != 1:
        raise UserError("A peer is one replica over all of its devices. Leave out --replicas.")
    # A peer starts from the founding, and follows the amendments from there.
    changes = {name: first[name] for name in fixed if name in given}
    paths = config.data.path if "data.path" in given else _data_of_peer(store, config)
    if rules.own_data and len(paths) != len(founders.data.weights):
        changes |= {name: () for name in mixture if name not in given}
    tokenizer = _tokenizer_of_peer(store, config)
    changes |= {"data.path": paths, "data.tokenizer": tokenizer}
    return updated(config, nested(changes.items()))


def join(url: str, store: Store, config: Config, options: PeerOptions) -> int:
    """Trains as a peer. Gives 0 when the swarm has finished, or the signal that stopped it.

    The settings that `config.sources` does not name have come from the store.
    """
    buckets.require_upgraded(store, url)
    out, founding = Path(config.out).expanduser(), store.log.terms.config
    given, is_new = config.sources, not (out / DIRECTORY).exists()
    if is_new and (out / folder.METRICS).exists():
        raise UserError(f"{out} holds a run that is not a swarm's. Choose another --out.")
    # The default --out is named by run.json, so a false one would find a folder with no pin.
    for place in [out] if "out" in given else out.parent.glob("swarm-*"):
        key_files.check_pin(place / DIRECTORY, store.log, url, options.founder, own=place == out)
    config, known = _for_peer(store, config), lineage.known_to_swarm(founding, store.file)

    def is_own(corpus: data.Corpus) -> bool:
        own = corpus.fingerprint != known.fingerprint
        if own and not ("data.path" in given and store.log.history.period(NEVER).settings.own_data):
            ours = ", ".join(config.data.path) or "its Python's standard library"
            raise UserError(
                f"This peer's data, {ours}, is not the founder's. Give --data.path a copy of that."
            )
        stored = own and corpus.masked and stored_tokenizer(store)
        if stored and data.load_tokenizer(stored).templates != corpus.tokenizer.templates:
            raise UserError(
                "This peer's conversations go through another chat template than the swarm's. "
                f"Leave out --data.tokenizer, or prepare them with --tokenizer {stored}."
            )
        return own

    if is_new and not options.founder:
        _log.info("This peer will trust the founder's key %s, and no other.", store.log.founder)
    # Ahead of the loop, which would tie --out to the wrong data. Hosts must first meet there.
    if is_new and config.cluster.processes is None:
        is_own(lineage.reopened(config.data, known))

    def connect(run: Run) -> Swarm:
        own_data = is_own(run.corpus)

        def of_the_day(day: dict[str, Any]) -> Config:
            if own_data:  # The founder's mixture is of other corpora.
                day = day | {"trainer": day["trainer"] | {"data": founding["trainer"]["data"]}}
            return _amended(run.config, founding, day)

        pinned = dataclasses.replace(options, founder=options.founder or store.log.terms.founder)
        return Swarm(run, url, of_the_day, pinned, own_data=own_data)

    # The loop's advice is for `train`, and names flags that a peer cannot change.
    try:
        more = more_copies(config, options.overlap)
        return loop.train(
            config, connect, known=known, frozen_source=frozen.source(store), more_copies=more
        )
    except Diverged as error:
        cause = re.sub(r" Try .*", "", str(error))
        raise Diverged(f"{cause} {_after_divergence(url, out)}") from None
    except UserError as error:
        cause, advised, _ = str(error).partition("These would fit:")
        if not advised:
            raise
        raise UserError(
            f"{cause}A peer is one replica on all the devices that it sees. Leave out --mesh.fsdp, "
            "or show it fewer, as with CUDA_VISIBLE_DEVICES or --mesh.cpu-devices."
        ) from None


def _after_divergence(url: str, out: Path) -> str:
    store = open_store(url)
    healthy = max((record["round"] for record in folder.read_metrics(out)), default=0)
    today = _amended(
        config_of(store), store.log.terms.config, store.log.history.period(NEVER).config
    )
    rate = f"--inner.learning-rate {today.inner.learning_rate / 10:.3g}"
    if not (
        kept := [round for round in store.run(evidence.milestones(store.log)) if round <= healthy]
    ):
        return f"The swarm has no milestone from before, so its founder must start another: {rate}."
    return (
        "If other peers diverge too, join again after the founder has gone back, at a lower rate:\n"
        f"  sparseloco swarm rollback {shlex.quote(url)} --round {kept[-1]} {rate}"
    )


def stored_tokenizer(store: Store) -> str | None:
    """A local copy of the founder's tokenizer. None for a swarm that stored only its name."""
    if not (hashes := {n: h for n, h in store.log.file_hashes.items() if n != folder.USAGE}):
        return None
    place = cache_folder() / "swarm-tokenizers" / records.root(map("".join, sorted(hashes.items())))
    place.mkdir(parents=True, exist_ok=True)
    for name, hash in hashes.items():
        if not (place / name).is_file() or records.sha256((place / name).read_bytes()) != hash:
            write_atomically(place / name, store.file(name))
    return str(place)


class SwarmModel(NamedTuple):
    """A swarm's model."""

    config: Config
    params: Any
    round: int
    tokenizer: str | None
    corpus: str | None
    """The fingerprint of the founder's data."""


def _in_shards(model: Trainable, mesh: Mesh) -> Any:
    return jax.tree.map(
        lambda x, spec: x.update(sharding=NamedSharding(mesh, spec)),
        model.shapes,
        model.specs(sharding.Ways.of(mesh)),
    )


def load_anchor(
    url: str, round: int | None = None, scratch: Path | None = None, unmerged: bool = False
) -> SwarmModel:
    """As it was before `round`, or the newest, merged with any frozen weights. It needs no key.

    The anchor is shared out among this host's devices, or kept on the disk of the
    folder `scratch`.
    """
    store = open_store(url, say=_log.warning)
    config = config_of(store)
    model, methods = config.trainable, _methods(config, store.log.terms.config)
    mesh = None if scratch else Mesh(jax.local_devices(), (sharding.FSDP,))
    like = _in_shards(model, mesh) if mesh else model.shapes
    params, round = opening.read_anchor(store, like, methods, round, scratch)
    if not unmerged:
        params = whole_model(config, params, frozen.source(store), mesh)
    return SwarmModel(
        config, params, round, stored_tokenizer(store), store.log.terms.config.get("corpus")
    )


def upgrade(url: str, key: Path | None, paths: tuple[str, ...], tokenizer: str | None) -> int:
    """`paths` and `tokenizer` are for data that has moved since the founding."""
    store, signer = open_store(url, say=_log.warning), key_files.load(key)
    store.run(store.log.require_founder(signer))
    terms, config = store.log.terms, config_of(store)
    methods, shapes = _methods(config, terms.config), config.trainable.shapes
    if not isinstance(store.log, buckets.EarlierLog):  # At most the last write is left to do.
        if paths:
            local_paths.remember(terms, paths)
        return upgrading.upgrade(store, signer, shapes, methods, upgrading.Filling(dict))
    name = tokenizer or stored_tokenizer(store) or config.data.tokenizer
    config = updated(config, {"data": {"path": paths or config.data.path, "tokenizer": name}})
    known = lineage.known_to_swarm(terms.config, store.file)
    try:
        corpus = lineage.reopened(config.data, known)
    except UserError as error:
        raise UserError(f"{error} Give --data.path, or --data.tokenizer, a copy.") from None
    if corpus.fingerprint != known.fingerprint:
        raise UserError("That is not the swarm's data. Give --data.path a copy of that.")

    def in_full(values: dict[str, Any]) -> dict[str, Any]:
        trainer = local_paths.hidden(with_defaults(Config.from_stored(values["trainer"])))
        notes = {name: note for name, note in corpus.notes.items() if name != "inherited"}
        return (
            values
            | founder.as_config({"notes": notes})
            | {"trainer": founder.as_config(_shared(trainer))}
        )

    def dealt(at: records.Agreement) -> tuple[tuple[records.Portion, records.Deal], ...]:
        rules, members = store.log.rules(at.round), store.log.members
        today, step = (
            _amended(config, terms.config, rules.config),
            store.log.history.progress(at.round),
        )
        readers = [members.table[peer].slot for peer in at.turns if members.admits(peer)]
        return batches.continued(corpus, today, terms.settings.slots, step, readers)

    files = local_paths.hidden_in(corpus.tokenizer.files()) if not store.log.file_hashes else {}
    portions = tuple(portion for portion, _ in dealt(terms.start))
    filling = upgrading.Filling(
        in_full,
        portions,
        lambda at: tuple(deal for _, deal in dealt(at)),
        files | lineage.for_peers(corpus),
    )
    round = upgrading.upgrade(store, signer, shapes, methods, filling)
    local_paths.remember(open_store(url).log.terms, config.data.path)
    return round
