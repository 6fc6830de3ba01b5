"""Small corpora and a small trained tokenizer."""

import json

import numpy as np

from sparseloco_jax.data import load_tokenizer
from sparseloco_jax.data.documents import token_batches

TEXTS = ['Première ligne, "quoted" ]\nand 日本語 🙂', "second", "third {\n\n  indented"]


def json_lines(texts=TEXTS, **options):
    return "".join(json.dumps({"id": 1, "text": text}, **options) + "\n" for text in texts)


def prose(count, seed=0):
    rng = np.random.default_rng(seed)
    words = ["the", "replica", "sends", "a", "payload", "of", "chunks", "naïve", "anchor", "1984"]
    return [
        "".join(" ".join(rng.choice(words, 6)) + ".\n" for _ in range(rng.integers(1, 9)))
        for _ in range(count)
    ]


def read(path, tokenizer="bytes"):
    batches = token_batches([path], load_tokenizer(tokenizer), "text")
    return [int(token) for batch in batches for token in batch.tokens]


def as_bytes(texts):
    """What the byte tokenizer must make of these documents."""
    return list("".join(text + "\0" for text in texts).encode())


def train_tokenizer(folder, vocab_size=300):
    """A byte-level BPE that puts <s> first, saved with truncation on, as some on the hub are."""
    import tokenizers

    model = tokenizers.ByteLevelBPETokenizer()
    model.train_from_iterator(
        prose(20), vocab_size, show_progress=False, special_tokens=["<s>", "<end>"]
    )
    model.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    model.enable_truncation(8)
    folder.mkdir()
    model.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": {"content": "<end>"}}')
    model.no_truncation()
    return model
