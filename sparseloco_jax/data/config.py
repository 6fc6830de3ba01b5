"""What to train on."""

import dataclasses
import math
import re
from typing import Literal

from sparseloco_jax import settings
from sparseloco_jax.errors import UserError
from sparseloco_jax.settings import Varies, setting

DEFAULT_VALIDATION_FRACTION = 0.02
DEFAULT_CACHE_GB = 20.0
SpecialTokens = Literal["auto", "text", "tokens"]
# A corpus is compared by its fingerprint, not by how it was named.
_NAMES = Varies.ON_RESUME


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """The corpus, and the batches that are cut from it."""

    path: tuple[str, ...] = setting((), varies=_NAMES | Varies.BY_HOST)
    """Files and folders of text, records or tokens, or folders from `prepare`: here, in a bucket
    (s3://, gs://, az://) or on the hub (hf://). Default: Python's standard library."""
    tokenizer: str = setting("bytes", varies=_NAMES | Varies.BY_HOST)
    """bytes, or a Hugging Face tokenizer by name or path. A prepared folder brings its own."""
    text_field: str = setting("text", varies=_NAMES)
    """The field of a record that holds its text, messages or tokens. Of several with commas
    between them, the first that a record has."""
    token_dtype: Literal["auto", "uint8", "uint16", "uint32"] = setting("auto", varies=_NAMES)
    """The type of the tokens in files that do not state it. auto: uint16, or uint32 if the
    vocabulary needs it."""
    validation_fraction: float | None = setting(None, 0, 0.999999, above=True)
    """The share of tokens held out. Default: the data's own validation files, or else what
    `prepare` was given, or 0.02."""
    sequence_length: int = setting(64, 1)
    """Tokens in one training sequence."""
    batch_size: int = setting(8, 1)
    """Sequences per replica and step."""
    special_tokens: SpecialTokens = setting("auto", varies=_NAMES)
    """What the spelling of a special token, such as <s>, is inside a document. auto: text, unless
    the document both begins and ends with one."""
    isolate_documents: bool = False
    """Documents that share a sequence do not attend to each other."""
    weights: tuple[float, ...] = setting((), 0)
    """One for each path, which makes each a corpus of its own, drawn from in these proportions."""
    reweight: tuple[str, ...] = setting((), varies=Varies.ON_BRANCH)
    """Other weights from a step on, each as STEP:WEIGHT,WEIGHT,..."""
    names: tuple[str, ...] = setting((), varies=_NAMES)
    """What the metrics call each corpus of a mixture. Default: the last part of its path."""
    cache_gb: float = setting(
        DEFAULT_CACHE_GB, 0, above=True, varies=_NAMES | Varies.BY_HOST | Varies.BY_PEER
    )
    """The most that data from a bucket or the hub takes on this machine's disk, in gigabytes."""

    def __post_init__(self) -> None:
        settings.check(self, "data.")
        if not all((*self.path, *self.names, self.tokenizer, self.text_field)):
            raise UserError(
                "data.path, data.names, data.tokenizer and data.text_field must not be empty."
            )
        if (self.reweight or self.names) and not self.weights:
            raise UserError("data.reweight and data.names are for a mixture. Give data.weights.")
        if self.names and not len(set(self.names)) == len(self.names) == len(self.weights):
            raise UserError("data.names must be one different name for each of data.weights.")
        self.schedule()

    def schedule(self) -> list[tuple[int, tuple[float, ...]]]:
        """Each set of weights, after the number of steps that are taken before it applies."""
        schedule = [(0, self.weights)] if self.weights else []
        for entry in self.reweight:
            try:
                step, *weights = re.split("[:,]", entry)
                schedule.append((int(step), tuple(map(float, weights))))
            except ValueError:
                schedule.append((0, ()))
            (before, _), (now, changed) = schedule[-2:]
            if now <= before or len(changed) != len(self.weights):
                raise UserError(
                    f"data.reweight must be a step after {before}, a colon, and "
                    f"{len(self.weights)} weights with commas between them, not {entry!r}."
                )
        for _, given in schedule:
            if not (0 < sum(given) < math.inf and min(given) >= 0):
                raise UserError(f"The data's weights must be at least 0, and not all 0: {given}.")
        return schedule

    def reweighted(self, step: int, weights: tuple[float, ...]) -> "DataConfig":
        """With `weights` from `step` to the end. Every earlier batch stays as it was."""
        if step == 0:
            return dataclasses.replace(self, weights=weights, reweight=())
        kept = self.reweight[: sum(0 < at < step for at, _ in self.schedule())]
        return dataclasses.replace(self, reweight=(*kept, f"{step}:{','.join(map(str, weights))}"))
