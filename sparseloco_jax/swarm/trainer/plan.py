"""What a swarm would cost one peer, worked out from shapes and measured rates."""

import dataclasses
import math

import jax

from sparseloco_jax.swarm.anchor.anchor import Anchor
from sparseloco_jax.swarm.anchor.cells import Spread
from sparseloco_jax.swarm.protocol.repairs import LONGEST_PAUSE
from sparseloco_jax.swarm.protocol.scoring import MOST_SCORED
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.store.clock import TRANSFERS
from sparseloco_jax.swarm.trainer.transport import SCORE_BATCHES
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.mesh import MeshLayout
from sparseloco_jax.training.methods import build_method, count
from sparseloco_jax.training.plan import Hardware, PeerResources, step_seconds
from sparseloco_jax.training.state import state_shapes

# Core-seconds for a byte, from scripts/bench_swarm.py on an AMD EPYC.
_CHECK, _SUM, _AVERAGE = 29e-9, 10e-9, 34e-9
"""Of each packed payload."""
_DECODE = 57e-9
_HASH, _SAVE, _COMPRESS, _NORM, _THIN = 0.8e-9, 1.6e-9, 4e-9, 0.75e-9, 1.1e-9
"""Of float32 state."""
_GOODPUT = 0.95
"""Of a link, after the headers of TCP and IP."""
_REQUESTS, _REQUESTS_PER_PEER = 30, 1
"""In a round, other than for parts."""
_PER_OUTBOX, _PER_ASKED = 5, 50
"""A sealer's further requests in a round, for each outbox, and for each that has a turn."""


@dataclasses.dataclass(frozen=True)
class Costs:
    """Seconds are of one cycle of fragments. Work on the devices is counted at a host's speed."""

    payload_bytes: int
    download_bytes: int
    upload_seconds: float
    download_seconds: float
    codec_seconds: float
    """Checking and decoding, which go on during the download."""
    local_seconds: float
    """Compressing, saving, averaging and hashing."""
    thinning_seconds: float
    """With `keep`, from the upload's end until this peer sees the sealer's average."""
    exchange_seconds: float
    snapshot_seconds: float
    join_seconds: float | None
    """With the rounds that pass meanwhile. None if a joiner would never catch up."""
    requests_per_round: int
    memory_per_host: int
    disk_per_host: int
    sealer_seconds: float
    """What a sealer adds to the exchange if all others have outboxes: copying, and scoring."""
    sealer_requests: int


def _noticed(waited: float) -> float:
    """How late a peer that has waited so long sees a change in the store, on average."""
    return min(waited / 8, LONGEST_PAUSE) / 2


def of_anchor(
    anchor: Anchor,
    rules: Settings,
    peers: int,
    mbps: tuple[float, float],
    peer: PeerResources,
    training_seconds: float,
    private_copies: float = 1,
    loss_seconds: float = 0,
) -> Costs:
    """A peer saves `private_copies` of the weights in each round: its error buffer, and more.

    `mbps` is down and up. A sealer has such hosts too, and takes `loss_seconds` for each loss.
    """
    hosts, others, method = peer.hosts or 1, min(peers, rules.cap) - 1, anchor.method
    cores, fragments = hosts * min(peer.host_cores, TRANSFERS), len(anchor.by_fragment)
    limits = [limit for n in range(fragments) for limit in anchor.limits_of(n) if limit]
    thinned = [limit for n in range(fragments) for limit in anchor.limits_of(n, thinned=True)]
    weights = 4 * sum(math.prod(shape) for held in anchor.by_fragment for shape in held.shapes)
    payload, snapshot = sum(limits), sum(anchor.snapshot_limits)
    journal, all_payloads = private_copies * weights, (others + 1) * payload
    down, up, sealer_down, sealer_up = (
        _GOODPUT * 1e6 / 8 * x for x in (*mbps, *(peer.sealer_mbps or x for x in mbps))
    )

    received, applied = (sum(thinned),) * 2 if method.keep else (others * payload, all_payloads)
    upload, download = payload / up, received / down
    check = _CHECK + (0 if rules.packed else _DECODE)
    codec = applied * (_CHECK if method.keep else check) / cores
    norm = (applied * _SUM + weights * _NORM) / cores if method.stride else 0
    applying = norm + (applied * _AVERAGE + snapshot * _HASH) / cores
    compressing = weights * (_COMPRESS + _NORM * bool(method.stride))
    refunding = (payload + applied) * _AVERAGE + weights * _NORM if method.keep else 0
    # A host writes its journal with one thread.
    saving = fragments * journal * _SAVE / hosts / peer.save_every
    local = applying + (compressing + refunding) / cores + saving

    losses = 1 + min(others + 1, max(rules.sample, MOST_SCORED)) + 2 * min(others + 1, rules.sample)
    collecting, sealer = others * payload / sealer_down, fragments * losses * loss_seconds
    thinning = 0.0
    if method.keep:
        summing = (all_payloads * _SUM + weights * _THIN) / cores
        thinning = collecting + all_payloads * check / cores
        thinning += max(summing, received / sealer_up) + codec + norm
        waits = upload, upload + collecting, upload + thinning  # The sealer's two, and the peer's.
        thinning += fragments * sum(_noticed(waited / fragments) for waited in waits)
    else:
        sealer += collecting + others * payload / sealer_up
    exchange = local + upload + thinning + max(download, codec)

    fetch = snapshot / down + snapshot * _HASH / cores
    replay, cycle = max(applied / down, codec) + applying, training_seconds + exchange
    behind = rules.snapshot_every / fragments / 2 + fetch / cycle
    join = fetch + behind * replay / (1 - replay / cycle) if replay < cycle else None

    parts = len(limits) / fragments
    as_sealer = (others + 1) * (parts + _REQUESTS_PER_PEER) + _REQUESTS
    requests = as_sealer - (others - 1) * parts if method.keep else as_sealer
    held = min(2 * rules.snapshot_every / fragments * applied, snapshot)
    copies = others * (parts * (not method.keep) * 2 + _PER_ASKED) + (peers - 1) * _PER_OUTBOX
    in_hand = 2 * payload + received * bool(method.keep)
    return Costs(
        *(payload, received),
        *(upload, download, codec, local, thinning, exchange, fetch),
        join_seconds=join,
        requests_per_round=round(requests),
        memory_per_host=round((journal + in_hand) / hosts + 2 * (others + 1) * max(limits)),
        # Two journals while one takes the other's place, a snapshot on its way, and downloads.
        disk_per_host=round((2 * journal + snapshot + max(held, all_payloads)) / hosts),
        sealer_seconds=sealer,
        sealer_requests=round(as_sealer + copies),
    )


def of_run(config: Config, hardware: Hardware, layout: MeshLayout, peer: PeerResources) -> Costs:
    """A swarm under the default rules, with a peer for each of the run's replicas."""
    shapes, method = config.trainable.shapes, build_method(config)
    anchor = Anchor.for_founding(shapes, lambda _: method, {}, Spread([None], 0), None)
    saved = [jax.eval_shape(chain.init, shapes) for chain in (method.inner, method.sender)]
    hosts = peer.hosts or -(-layout.ways.devices // 8)
    found = of_anchor(
        anchor,
        Settings(),
        config.replicas,
        hardware.mbps,
        dataclasses.replace(peer, hosts=hosts),
        config.sync_every * step_seconds(config, hardware, layout),
        private_copies=count(saved) / count(shapes) + (config.fragments > 1),
        loss_seconds=SCORE_BATCHES
        * step_seconds(config, hardware, layout)
        / 3,  # No backward pass.
    )
    # The trainer's checkpoints come on top. The oldest goes only when a new one is whole.
    checkpoint = 4 * count(state_shapes(method, shapes, 1)) // hosts
    kept = 0 if "://" in (config.checkpoint.directory or "") else config.checkpoint.keep + 1
    frozen = 4 * count(config.trainable.frozen_shapes)  # At most: bfloat16 takes half.
    download = frozen / (_GOODPUT * 1e6 / 8 * hardware.link_mbps)
    return dataclasses.replace(
        found,
        join_seconds=found.join_seconds and found.join_seconds + download,
        memory_per_host=found.memory_per_host + checkpoint,
        disk_per_host=found.disk_per_host + kept * checkpoint + bool(kept) * frozen // hosts,
    )
