"""What a run would cost in memory, traffic and time, worked out from shapes alone."""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import jax

import sparseloco_jax as sl
from sparseloco_jax import settings
from sparseloco_jax.compress.payload import is_compressed
from sparseloco_jax.errors import UserError
from sparseloco_jax.settings import setting
from sparseloco_jax.training import layouts, rule
from sparseloco_jax.training.config import CompressConfig, Config, OuterConfig
from sparseloco_jax.training.mesh import MeshLayout, ways_of
from sparseloco_jax.training.methods import build_method

# The range that the paper and its deployments cover, in order of preference.
_KEPT_OF_4096 = (128, 64, 32)
_ROUND_LENGTHS = (15, 30, 50, 100, 250)


@dataclasses.dataclass(frozen=True)
class Hardware:
    """What the run would use."""

    devices: int | None = setting(None, 1)
    """Accelerators of all replicas together. Default: the fewest that hold the run."""
    device_gb: float = setting(80.0, 0, above=True)
    """Memory of one device."""
    device_tflops: float = setting(200.0, 0, above=True)
    """Model TFLOP/s that one device sustains: its peak times its utilization."""
    step_seconds: float | None = setting(None, 0, above=True)
    """A measured time for one step, in place of the estimate from --device-tflops."""
    link_mbps: float = setting(500.0, 0, above=True)
    """Mbit/s of each replica's link to the others, in each direction."""
    target_share: float = setting(0.9, 0, 0.9999, above=True)
    """The share of time spent training that the suggested k and H must reach."""

    def __post_init__(self) -> None:
        settings.check(self)

    @property
    def default_room(self) -> float:
        """The bytes that JAX takes of a GPU: three quarters, of what are really GiB."""
        return 0.75 * self.device_gb * 2**30


@dataclasses.dataclass(frozen=True)
class PeerResources:
    """With --swarm."""

    up_mbps: float | None = setting(None, 0, above=True)
    """Mbit/s of a peer's uploads, if they differ from --link-mbps."""
    hosts: int | None = setting(None, 1)
    """Of one peer, which share its link. Default: one for every eight devices."""
    host_cores: int = setting(32, 1)
    """CPU cores of each host."""

    def __post_init__(self) -> None:
        settings.check(self)


@dataclasses.dataclass(frozen=True)
class Estimate:
    """One method. Bytes are one replica's."""

    method: str
    state_bytes_per_device: int
    activation_bytes_per_device: int
    bytes_per_round: int
    syncs_per_round: int
    seconds_per_sync: float
    training_share: float


def choose_layout(config: Config, hardware: Hardware) -> MeshLayout:
    """The mesh that `train` would build on these devices."""
    replicas, devices, ways = config.replicas, hardware.devices, ways_of(config, hardware.devices)
    if devices is None:
        while not config.mesh.fsdp and ways.fsdp < config.model.width:
            if (
                sum(_memory(config, hardware, MeshLayout(replicas, ways)))
                <= hardware.device_gb * 1e9
            ):
                break
            ways = ways._replace(fsdp=2 * ways.fsdp)
        return MeshLayout(replicas, ways)
    if devices % ways.devices or replicas % (devices // ways.devices):
        raise UserError(
            f"{replicas} replicas do not spread evenly over {devices} devices in groups of "
            f"{ways.devices}. Try --devices {replicas * ways.devices}."
        )
    return MeshLayout(devices // ways.devices, ways)


def _memory(config: Config, hardware: Hardware, layout: MeshLayout) -> layouts.Memory:
    return layouts.memory(layouts.settled(config, layout, hardware.default_room), layout)


def step_seconds(config: Config, hardware: Hardware, layout: MeshLayout) -> float:
    length = config.data.sequence_length
    tokens = length * config.data.batch_size * config.replicas
    operations = config.trainable.flops_per_token(length) * tokens
    speed = hardware.device_tflops * 1e12 * layout.devices
    return hardware.step_seconds or operations / speed


def _sync(config: Config, hardware: Hardware) -> tuple[int, float]:
    """The bytes that a replica sends in one sync, and the seconds that its link is busy."""
    payloads = build_method(config).payloads(config.trainable.shapes)
    sent, others = sl.payload_bytes(payloads), config.replicas - 1
    # Payloads are gathered, so each replica receives all the others'. Dense arrays are summed on
    # their way round a ring, which they pass twice.
    gathered = any(map(is_compressed, jax.tree.leaves(payloads, is_leaf=is_compressed)))
    received = sent * others * (1 if gathered else 2 / config.replicas)
    return sent, 8 * received / (hardware.link_mbps * 1e6)


def _as_method(config: Config, method: str) -> Config:
    """The settings of compression belong to the run's own method. Others take their defaults."""
    if method == config.method:
        return config
    changes: dict = {"method": method, "compress": CompressConfig(), "outer": OuterConfig()}
    return dataclasses.replace(config, **changes)


def estimate(config: Config, hardware: Hardware, layout: MeshLayout) -> list[Estimate]:
    """SparseLoCo, DiLoCo, data parallel, and the run's own method if it is another."""
    training = config.sync_every * step_seconds(config, hardware, layout)
    estimates = []
    for method in dict.fromkeys(["sparseloco", "diloco", "ddp", config.method]):
        variant = _as_method(config, method)
        sent, seconds = _sync(variant, hardware)
        syncs = config.sync_every if build_method(variant).every_step else 1
        share = training / (training + syncs * seconds)
        memory = _memory(variant, hardware, layout)
        estimates.append(Estimate(method, *memory, syncs * sent, syncs, seconds, share))
    return estimates


class Suggestion(NamedTuple):
    k: int
    sync_every: int
    training_share: float
    decay: float
    step_ahead: float
    untested: list[str]
    """How it lies outside the range in which the rule was measured."""


def _round_lengths(steps: int) -> list[int]:
    """Those that leave the run enough rounds."""
    longest = max(1, steps // rule.FEWEST_ROUNDS)
    return [length for length in _ROUND_LENGTHS if length <= longest] or [longest]


def suggest(config: Config, hardware: Hardware, layout: MeshLayout) -> Suggestion:
    """The largest k, then the shortest round, that reach the target; or else the cheapest pair."""
    config, step = _as_method(config, "sparseloco"), step_seconds(config, hardware, layout)
    unset = {"fragments": 1, "compress": {"decay": None}, "outer": {"step_ahead": None}}
    config, suggestions = settings.updated(config, unset), []

    @functools.cache
    def sync_seconds(k: int) -> float:
        return _sync(settings.updated(config, {"compress": {"k": k}}), hardware)[1]

    for kept, length in itertools.product(_KEPT_OF_4096, _round_lengths(config.steps)):
        run = dataclasses.replace(config, sync_every=length)
        k = max(kept * config.compress.chunk_size // 4096, rule.least_k(run))
        share = length * step / (length * step + sync_seconds(k))
        suggestions.append(Suggestion(k, length, share, *rule.feedback(run), rule.untested(run)))
        if share >= hardware.target_share:
            return suggestions[-1]
    return max(suggestions, key=lambda suggestion: suggestion.training_share)
