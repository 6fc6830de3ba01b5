"""Small corpora and a small trained tokenizer."""

import json

import numpy as np

from sparseloco_jax.data import DataConfig, load_tokenizer, open_corpus
from sparseloco_jax.data.documents import Job, token_batches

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


def read(path, tokenizer="bytes", **options):
    batches = token_batches(Job([path], load_tokenizer(tokenizer), **options))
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


SPECIAL = ["<s>", "</s>", "<|user|>", "<|bot|>", "<|stop|>"]
S, END, USER, BOT, STOP = range(5)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|bot|>' if m.role == 'assistant' else '<|user|>' }}{{ m.content }}<|stop|>"
    "{% endfor %}{% if add_generation_prompt %}<|bot|>{% endif %}"
)


def spelling_tokenizer(folder, merges=(), dropout=None, **settings):
    """The special tokens, then one for each byte, so that `spelled` can restate it by hand."""
    import tokenizers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = {t: n for n, t in enumerate([*SPECIAL, *alphabet, *map("".join, merges)])}
    model = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, list(merges), dropout=dropout))
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    model.add_special_tokens(SPECIAL)
    model.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", S)]
    )
    folder.mkdir(exist_ok=True)
    model.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>"} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def spelled(*parts):
    """The tokens of `spelling_tokenizer` for tokens and for ASCII text, read as plain text."""
    odd = {" ": 5 + 188 + 32, "\n": 5 + 188 + 10}
    return [
        token
        for part in parts
        for token in ([part] if isinstance(part, int) else [odd.get(c, ord(c) - 28) for c in part])
    ]


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)]}


def opened(*paths, sequence_length=8, whole=False, **settings):
    config = DataConfig(tuple(map(str, paths)), sequence_length=sequence_length, **settings)
    return open_corpus(config, hold_out_all=whole)
