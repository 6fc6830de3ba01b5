"""What a run would cost in memory, traffic and time, worked out from shapes alone."""

import dataclasses
from collections.abc import Callable

from sparseloco_jax import settings
from sparseloco_jax.errors import UserError
from sparseloco_jax.settings import setting
from sparseloco_jax.training import advice, layouts, links
from sparseloco_jax.training.config import CompressConfig, Config, OuterConfig
from sparseloco_jax.training.mesh import MeshLayout, ways_of
from sparseloco_jax.training.methods import build_method

_EIGHT_BITS = "diloco-8-bit"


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
    up_mbps: float | None = setting(None, 0, above=True)
    """Mbit/s of its uploads, if they differ from --link-mbps."""
    target_share: float = setting(0.9, 0, 0.9999, above=True)
    """The share of time spent training that the suggested k and H must reach."""

    def __post_init__(self) -> None:
        settings.check(self)

    @property
    def mbps(self) -> tuple[float, float]:
        """Down, and up."""
        return self.link_mbps, self.up_mbps or self.link_mbps

    @property
    def default_room(self) -> float:
        """The bytes that JAX takes of a GPU: three quarters, of what are really GiB."""
        return 0.75 * self.device_gb * 2**30


@dataclasses.dataclass(frozen=True)
class PeerResources:
    """With --swarm."""

    sealer_mbps: float | None = setting(None, 0, above=True)
    """Mbit/s of the sealer's link, each way. Default: those of a peer."""
    save_every: int = setting(1, 1)
    """As for `swarm join`. The times are then means over so many rounds."""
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
    bytes_received_per_round: int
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


def _sync(config: Config, hardware: Hardware) -> tuple[links.Traffic, float]:
    """A replica's bytes in one sync, and the seconds that its link is busy."""
    method = build_method(config)
    moved = links.traffic(method.payloads(config.trainable.shapes), method.keep, config.replicas)
    return moved, 8 * moved.received / (min(hardware.mbps) * 1e6)


def _as_method(config: Config, method: str) -> Config:
    """The settings of compression belong to the run's own method. Others take their defaults."""
    if method == config.method:
        return config
    changes: dict = {"method": method, "compress": CompressConfig(), "outer": OuterConfig()}
    return dataclasses.replace(config, **changes)


def estimate(config: Config, hardware: Hardware, layout: MeshLayout) -> list[Estimate]:
    """SparseLoCo, DiLoCo at 32 and 8 bits, data parallel, and the run's own method."""
    training = config.sync_every * step_seconds(config, hardware, layout)
    variants = {name: _as_method(config, name) for name in ("sparseloco", "diloco")}
    variants[_EIGHT_BITS] = dataclasses.replace(variants["diloco"], compress=CompressConfig())
    variants |= {name: _as_method(config, name) for name in ("ddp", config.method)}
    estimates = []
    for method, variant in variants.items():
        moved, seconds = _sync(variant, hardware)
        if method == _EIGHT_BITS:  # At its best, summed round a ring. `train` would gather these.
            moved, seconds = links.Traffic(*(size // 4 for size in moved)), seconds / 4
        syncs = config.sync_every if build_method(variant).every_step else 1
        share = training / (training + syncs * seconds)
        memory = _memory(variant, hardware, layout)
        each_way = syncs * moved.sent, syncs * moved.received
        estimates.append(Estimate(method, *memory, *each_way, syncs, seconds, share))
    return estimates


def suggest(
    config: Config,
    hardware: Hardware,
    layout: MeshLayout,
    in_swarm: Callable[[Config], advice.Seconds] | None = None,
) -> advice.Suggestion:
    """For the collective, or for a swarm whose exchanges take so long."""

    def in_collective(config: Config) -> advice.Seconds:
        seconds = _sync(config, hardware)[1]
        return advice.Seconds(seconds, seconds)

    config, step = _as_method(config, "sparseloco"), step_seconds(config, hardware, layout)
    exchange = in_swarm or in_collective
    return advice.suggest(config, step, exchange, hardware.target_share, in_swarm is not None)
