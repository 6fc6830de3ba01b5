"""The rules of a swarm, which its founder sets."""

import dataclasses

from sparseloco_jax.errors import UserError
from sparseloco_jax.settings import check, setting


@dataclasses.dataclass(frozen=True)
class Settings:
    """The rules of a swarm. An amendment can change all but `slots`."""

    quorum: int = setting(2, 1, 1024)
    """Valid payloads that a round needs. Set it above the number of peers that may be dishonest."""
    grace: float = setting(10.0, 0.01, 86400)
    """Seconds to wait for the others once a quorum has delivered. In a swarm with long rounds,
    peers wait a quarter of a round instead."""
    cap: int = setting(20, 1, 1024)
    """Most contributors to one round. The best rated get three places in four; the others, and
    peers with no ratings, take turns."""
    clip: float = setting(2.0, 1, 1000)
    """A payload's norm is cut to this multiple of the round's median."""
    score: bool | None = None
    """Leave out payloads that raise the loss on held-out data. Default: whenever a peer that may
    not seal contributes, and the sealer has a loss to score with."""
    sample: int = setting(8, 0, 1024)
    """Scored payloads of a round that are also tried on their peers' own rows, to see who has
    trained. As many, or 20 if that is more, are scored at all."""
    snapshot_every: int = setting(10, 1, 10**6)
    """Rounds between the snapshots from which peers join."""
    slots: int = setting(32, 1, 4096)
    """Most peers admitted at one time."""
    milestone_every: int | None = setting(None, 0, 10**6)
    """Rounds between the snapshots that are kept for good, to export or go back to. 0: none.
    Default: rounds 0, 10, 20 ... 80, and from there four each time that the swarm's age doubles."""
    private_outboxes: bool = False
    """Let an outbox be a directory, or lie at http:// or a private address. Whoever is admitted can
    then make the sealers send requests into their own networks."""
    own_data: bool = False
    """Let a peer train on data of its own, which it names with --data.path."""
    own_batch_size: bool = False
    """Let a peer choose its --data.batch-size. A larger one gives it no more weight."""
    packed: bool = True
    """Send payloads as the devices pack them. Entropy coding instead saves about a tenth
    of the bytes, and costs much CPU time."""

    def __post_init__(self) -> None:
        check(self)
        if self.quorum > min(self.cap, self.slots):
            raise UserError(
                f"A quorum of {self.quorum} could never be met: it must not exceed cap "
                f"({self.cap}) or slots ({self.slots})."
            )

    def keeps(self, round: int) -> bool:
        """Whether these rules make this round a milestone."""
        if self.milestone_every is not None:
            return self.milestone_every > 0 and round % self.milestone_every == 0
        # Among the snapshots that are written anyway, and few however long the swarm becomes.
        number, rest = divmod(round, -(-10 // self.snapshot_every) * self.snapshot_every)
        return not rest and number % 2 ** max(number.bit_length() - 3, 0) == 0


RULES = frozenset(field.name for field in dataclasses.fields(Settings))
