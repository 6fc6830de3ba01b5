"""Every setting of a run. The docstrings are the command line's help."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, Literal

from tyro.conf import Suppress

from sparseloco_jax import settings
from sparseloco_jax.compress import codes
from sparseloco_jax.data import DataConfig
from sparseloco_jax.errors import UserError
from sparseloco_jax.legacy import runs as legacy
from sparseloco_jax.models.config import LoraConfig, ModelConfig
from sparseloco_jax.models.trainable import Trainable, trainable
from sparseloco_jax.settings import Varies, setting

_log = logging.getLogger(__name__)
_OWN = Varies.ON_RESUME | Varies.BY_PEER
_BRANCH = Varies.ON_BRANCH
Source = Literal["flag", "tuning"]
"""A flag is honoured or refused. A default for tuning gives way to the run or the model."""


@dataclasses.dataclass(frozen=True)
class InnerConfig:
    """The optimizer of each step."""

    optimizer: str = "adamw"
    """adamw; muon, for the blocks' matrices at AdamW's step size, with AdamW for the rest; or any
    function from a learning rate to an optax optimizer, such as optax:lion."""
    learning_rate: float = setting(6e-3, 0, above=True, varies=_BRANCH)
    """The peak of the schedule."""
    schedule: Literal["cosine", "wsd"] = setting("cosine", varies=_BRANCH)
    """After a linear warm-up: a cosine decay; or a stable rate, and a linear decay at the end."""
    warmup_steps: int = setting(50, 0)
    """Steps until the peak."""
    decay_steps: int | None = setting(None, 0, varies=_BRANCH)
    """The length of wsd's decay. Default: a fifth of the steps."""
    final_fraction: float = setting(0.1, 0, 1, varies=_BRANCH)
    """The last step's rate, as a share of the peak."""
    b1: float = setting(0.9, 0, 0.999999)
    """AdamW's decay of the mean gradient."""
    b2: float = setting(0.95, 0, 0.999999)
    """AdamW's decay of the mean squared gradient."""
    weight_decay: float = setting(0.1, 0)
    """For all weights but the norms' scales."""
    clip_norm: float = setting(1.0, 0)
    """The largest global norm of a gradient. 0: no clipping."""
    accumulate: int = setting(1, 1, varies=Varies.ON_RESUME)
    """Split each batch into this many parts and add their gradients, to save memory."""
    earlier_decays: Suppress[tuple[str, ...]] = setting((), varies=Varies.ON_RESUME)
    """What the rate followed before the run's length or schedule changed. See `continuing`."""

    def __post_init__(self) -> None:
        settings.check(self, "inner.")


@dataclasses.dataclass(frozen=True)
class CompressConfig:
    """What a replica sends. diloco reads only `bits` and `scheme`, and ddp nothing."""

    selection: Literal["top_k", "random_k"] = "top_k"
    """Keep the largest entries, or random ones, whose indices cost nothing."""
    k: int | None = setting(None, 1)
    """Entries kept in each chunk. Default: 128; 32 for demo."""
    chunk_size: int = setting(4096, 1, 2**26)
    """Entries in a chunk."""
    bits: int | None = setting(None, 1, 32)
    """Bits per value: 1 to 8, 16 (bfloat16) or 32 (float32). Default: 2; 32 for diloco and demo."""
    scheme: str = "lloyd"
    """For 1 to 8 bits: lloyd, levels fitted to each chunk; or published, the paper's even bins."""
    decay: float | None = setting(None, 0, 1)
    """Of the error buffer. 0 turns error feedback off. Default: with a stride, what suits
    --sync-every and k; 0.95 with none; 0.999 for demo."""

    def __post_init__(self) -> None:
        settings.check(self, "compress.")
        if self.scheme not in codes.schemes():
            known = ", ".join(codes.schemes())
            raise UserError(f"compress.scheme must be one of {known}, not {self.scheme!r}.")
        if self.bits not in (None, *range(1, 9), 16, 32):
            raise UserError(f"compress.bits must be 1 to 8, 16 or 32, not {self.bits}.")


@dataclasses.dataclass(frozen=True)
class OuterConfig:
    """How the replicas' average moves the anchor, for sparseloco and diloco."""

    stride: float | None = setting(None, 0, varies=_BRANCH)
    """The anchor moves this many times as far as a replica did. 0: by the plain average. Default:
    1.8, unless you give a learning rate or momentum, random-k, or the published scheme."""
    warmup_rounds: int | None = setting(None, 0)
    """Rounds in which the outer step grows from a quarter to its full length. Default: with a
    stride, 30 at --sync-every 15, fewer if they are longer, and at most a third of the run."""
    keep: int | None = setting(None, 0)
    """Thin the average to this many entries of each chunk, so that the download does not grow with
    the replicas. Default: 0, all."""
    learning_rate: float | None = setting(None, 0, above=True, varies=_BRANCH)
    """Multiplies the step. Default: 1; 0.6 for diloco."""
    momentum: float | None = setting(None, 0, 0.999999)
    """Nesterov momentum. Default: 0; 0.9 for diloco."""
    step_ahead: float | None = setting(None, 0, 1)
    """The share of its error buffer by which a replica starts ahead of the anchor. Default: 0.3
    with a stride, and 0 with none."""
    local_momentum: bool = False
    """Each replica keeps an accumulator of its own, ahead of the exchange."""
    over: Literal["senders", "replicas"] = "senders"
    """Divide each entry by the replicas that sent it, or by all of them."""

    def __post_init__(self) -> None:
        settings.check(self, "outer.")


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """How replicas lie on devices."""

    fsdp: int | None = setting(None, 1)
    """Devices that share out a replica's weights and sequences. Default: all of the replica's
    devices that the next three leave, or 1."""
    data: int = setting(1, 1)
    """Copies of those, across which weights and gradients travel only once in a step."""
    expert: int = setting(1, 1)
    """Devices that each keep their own experts, and are sent the tokens."""
    tensor: int = setting(1, 1)
    """Devices that each keep a part of every matrix, and see the same sequences."""
    offload: bool = False
    """Keep the anchor and the error buffer in host memory between syncs."""
    cpu_devices: int | None = setting(None, 1, 1024)
    """With no accelerator, the CPU devices of this process. Default: enough for the replicas."""

    def __post_init__(self) -> None:
        settings.check(self, "mesh.")


@dataclasses.dataclass(frozen=True)
class ClusterConfig:
    """Several hosts. TPU pods and Slurm jobs need none of these."""

    coordinator: str | None = None
    """HOST:PORT of process 0."""
    processes: int | None = setting(None, 1)
    """How many processes train together."""
    process_id: int | None = setting(None, 0)
    """This process's number, from 0."""
    heartbeat_seconds: int = setting(30, 5)
    """A host that is silent for this long ends the run."""

    def __post_init__(self) -> None:
        settings.check(self, "cluster.")


@dataclasses.dataclass(frozen=True)
class CheckpointConfig:
    """When and where the run is saved. It also is at its end, on SIGTERM and on Ctrl-C."""

    every: int = setting(10, 1)
    """Rounds between checkpoints."""
    keep: int = setting(3, 2)
    """How many of the newest are kept."""
    directory: str | None = None
    """A directory that all hosts share, gs://BUCKET/PATH or s3://BUCKET/PATH. Default:
    OUT/checkpoints."""

    def __post_init__(self) -> None:
        settings.check(self, "checkpoint.")


@dataclasses.dataclass(frozen=True)
class LogConfig:
    """What is measured and shown."""

    eval_every: int = setting(10, 0)
    """Rounds between validations. 0: only at the end."""
    eval_sequences: int = setting(512, 1)
    """Held-out sequences in each validation, rounded down to whole batches; or all there are."""
    sample_tokens: int = setting(200, 0)
    """The length of the text generated at the end."""
    max_loss: float | None = setting(None, 0, above=True)
    """A higher loss counts as divergence. Default: three times that of a uniform guess."""
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Where metrics go besides OUT/metrics.jsonl."""
    peak_tflops: float | None = setting(None, 0, above=True)
    """Of one device, for the utilization. Default: the maker's figure, or else a measured one."""
    profile: bool = False
    """Write a profiler trace of one round to OUT/profile."""

    def __post_init__(self) -> None:
        settings.check(self, "log.")


@dataclasses.dataclass(frozen=True)
class Config:
    """Trains a language model. The same command again resumes from --out."""

    out: str = setting("runs/quickstart", varies=_OWN)
    """The run's directory."""
    method: Literal["sparseloco", "diloco", "ddp", "demo"] = "sparseloco"
    """sparseloco and diloco exchange once a round; ddp (data parallel) and demo at every step."""
    replicas: int = setting(4, 1, varies=_OWN)
    """Copies of the model, each with data of its own."""
    steps: int = setting(900, 1, 2**31 - 1, varies=_BRANCH)
    """Optimizer steps of each replica. More of them extend a stored run."""
    sync_every: int = setting(15, 1)
    """Steps in a round (H)."""
    fragments: int = setting(1, 1, 256)
    """Sync this many slices of the model in turn, each once in a round."""
    seed: int = setting(0, 0, 2**31 - 1)
    """Of the initial weights and the order of the data."""
    init: str | None = setting(None, varies=Varies.BY_PEER)
    """Start from the weights of a Hugging Face model or of a run. It sets the model's shape."""
    branch: str | None = setting(None, varies=Varies.BY_PEER | _BRANCH)
    """Go on from another run, with all of its state and settings. Its length, learning rates and
    data may be changed."""
    branch_round: int | None = setting(None, 1, varies=Varies.BY_PEER | _BRANCH)
    """The checkpoint to branch from. Default: the newest."""
    freeze: tuple[str, ...] = ()
    """Patterns of weights that are not trained, and get no adapter, such as embedding, '*norm',
    or blocks.0-11 for twelve layers. One that matches nothing lists the names."""
    frozen_hash: Suppress[str | None] = None
    """The SHA-256 that names the frozen weights, once they are stored."""
    compile_cache: bool = setting(True, varies=_OWN | Varies.BY_HOST)
    """Keep compiled programs on disk, so that the next start need not compile them again."""
    model: ModelConfig = ModelConfig()
    lora: LoraConfig = LoraConfig()
    data: DataConfig = setting(DataConfig(), varies=_BRANCH)
    inner: InnerConfig = InnerConfig()
    compress: CompressConfig = CompressConfig()
    outer: OuterConfig = OuterConfig()
    mesh: MeshConfig = setting(MeshConfig(), varies=_OWN)
    cluster: ClusterConfig = setting(ClusterConfig(), varies=_OWN | Varies.BY_HOST)
    checkpoint: CheckpointConfig = setting(CheckpointConfig(), varies=_OWN)
    log: LogConfig = setting(LogConfig(), varies=_OWN)
    sources: Suppress[Mapping[str, Source]] = dataclasses.field(default_factory=dict, compare=False)
    """Where some values came from, by name, since a value cannot show that. It is not stored."""

    def __post_init__(self) -> None:
        settings.check(self)
        if not self.out or "://" in self.out:
            raise UserError(
                f"out must be a local directory, not {self.out!r}. For a bucket, set "
                "checkpoint.directory."
            )
        if self.branch_round and not self.branch:
            raise UserError("branch_round needs branch, the run to go on from.")
        if self.fragments > self.sync_every:
            raise UserError(
                f"fragments ({self.fragments}) must be at most sync_every ({self.sync_every})."
            )
        if self.fragments > 1 and self.mesh.offload:
            raise UserError(
                "mesh.offload saves nothing when fragments are synced throughout a round. Leave "
                "out one of the two."
            )
        if self.data.batch_size % self.inner.accumulate:
            raise UserError(
                f"inner.accumulate ({self.inner.accumulate}) must divide data.batch_size "
                f"({self.data.batch_size})."
            )

    @property
    def trainable(self) -> Trainable:
        return trainable(self.model, self.lora, self.freeze)

    @property
    def rounds(self) -> int:
        return -(-self.steps // self.sync_every)

    @property
    def microbatch(self) -> int:
        """The sequences whose gradient a replica computes at once."""
        return self.data.batch_size // self.inner.accumulate

    def to_dict(self) -> dict[str, Any]:
        return settings.nested(settings.flatten(self))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Config":
        return settings.updated(cls(), values)

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> "Config":
        """The settings that a run or a swarm stored, in any release."""
        return cls.from_dict(legacy.settings(values))

    def differences(self, other: "Config", but: Varies = Varies.ON_RESUME) -> list[str]:
        """How `other` is a different run, one line for each setting."""
        pairs = zip(*(settings.flatten(c, without=but) for c in (self, other)), strict=True)
        return [
            f"{name} is {theirs!r} there and {ours!r} here"
            for (name, ours), (_, theirs) in pairs
            if ours != theirs
        ]

    def overrule(self, name: str, reason: str, stored: "Config | None" = None) -> None:
        """Refuses a flag, which is meant for this run. A preset or a file may serve many.

        The `stored` run may hold the same value, and then needs it again to be the same run.
        """
        value = name, dict(settings.flatten(self))[name]
        if self.sources.get(name) == "flag" and not (stored and value in settings.flatten(stored)):
            flag = name.replace("_", "-")
            raise UserError(f"--{flag} cannot be honoured: {reason}. Leave it out.")
        _log.warning("%s is ignored: %s.", name, reason)

    def inheriting(self, stored: "Config") -> "Config":
        """With a stored run's settings for those that are unset here."""
        ours = dict(settings.flatten(self))
        theirs = settings.flatten(stored, without=Varies.ON_RESUME)
        return settings.updated(self, settings.nested(x for x in theirs if ours[x[0]] is None))
