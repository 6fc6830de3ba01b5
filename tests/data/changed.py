"""Inputs that the first and the second reading rules read differently."""

import json
import os

import numpy as np

from tests.data.samples import spelling_tokenizer


def write(root):
    """Gives the settings of each case, by name."""
    plain = spelling_tokenizer(root / "plain")
    listed = {"261": {"content": "<think>", "special": False}}
    added = spelling_tokenizer(
        root / "added", added_tokens_decoder=listed, split_special_tokens=True
    )
    pages = [f"<p>{n}: <s>40</s> now\0 <think>25" for n in range(40)] + ["<s>framed</s>"] * 9
    for name in ("pages/a.jsonl", "split/train.jsonl", "split/val.jsonl", "split/README.md"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("".join(json.dumps({"text": f"{p}"}) + "\n" for p in pages))
        os.utime(root / name, ns=(0, 0))
    header = np.array([20240520, 1, 900] + [0] * 253, "<i4")
    (root / "llmc.bin").write_bytes(header.tobytes() + np.arange(900, dtype="<u2").tobytes())
    wide = spelling_tokenizer(root / "wide")
    definition = json.loads((root / "wide/tokenizer.json").read_text())
    definition["model"]["vocab"] |= {f"w{n}": n for n in range(261, 2**16)}
    (root / "wide/tokenizer.json").write_text(json.dumps(definition))
    np.save(root / "large.npy", np.arange(2**24 + 2**20, dtype=np.uint32).astype(np.uint8) % 251)
    cases = {
        "zero byte": ("pages", "bytes"),
        "special text": ("pages", plain),
        "added tokens": ("pages", added),
        "splits": ("split", "bytes"),
        "header": ("llmc.bin", wide),
        "order": ("large.npy", "bytes"),
    }
    return {
        name: {"path": (str(root / path),), "tokenizer": tokenizer, "sequence_length": 7}
        for name, (path, tokenizer) in cases.items()
    }
