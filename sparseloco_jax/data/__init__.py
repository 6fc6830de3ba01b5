"""From text files to the token sequences that each replica trains on."""

from sparseloco_jax.data.config import DataConfig
from sparseloco_jax.data.corpus import Corpus, open_corpus, tokenizer_of
from sparseloco_jax.data.prepare import prepare
from sparseloco_jax.data.sequences import replica_sequences, validation_sequences
from sparseloco_jax.data.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "Corpus",
    "DataConfig",
    "Tokenizer",
    "load_tokenizer",
    "open_corpus",
    "prepare",
    "replica_sequences",
    "tokenizer_of",
    "validation_sequences",
]
