"""The architectures, each with its traits and with Hugging Face's names for its parts."""

from sparseloco_jax.models.families import (
    gemma3,
    llama,
    mistral,
    olmo3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
)
from sparseloco_jax.models.families.family import Family

FAMILIES: dict[str, Family] = {
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_5": qwen3_5.FAMILY,
    "gemma3": gemma3.FAMILY,
    "olmo3": olmo3.FAMILY,
}
