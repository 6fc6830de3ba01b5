"""Inputs that earlier releases read differently."""

import json
import os

import numpy as np
import pyarrow.parquet

from tests.data.samples import chat, spelling_tokenizer, write_records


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


_BODY = "{{ m.content }}{{ m.reasoning_content if loop.last }}"
_BODY += "{{ m.tool_calls | tojson if m.tool_calls }}<|stop|>"
_TURNS = "{% for m in messages %}{{ m.role }}<|user|>BODY{% endfor %}"
_ASKS = "{% if add_generation_prompt %}assistant<|user|>{% endif %}"
_TAGGED = (
    "{% if m.role == 'assistant' %}{% generation %}BODY{% endgeneration %}{% else %}BODY{% endif %}"
)


def conversations(root, suffix, tagged):
    """Gives the path and the tokenizer. Record n says #n#, and only the early ones have changed."""
    template = _TURNS.replace("BODY", _TAGGED if tagged else "BODY").replace("BODY", _BODY) + _ASKS
    records = [chat(f"#{n}#", "yes", "and", "more " * (n % 9)) for n in range(300)]
    for n, record in enumerate(records):
        record["system"] = "Be brief. " * 9 * (n < 100)
        if n < 150 and n % 3 == 0:
            record["messages"][1]["reasoning_content"] = "thought"
        if n < 150 and n % 4 == 0:
            function = {"name": "f", "arguments": '{"a": 1}'}
            record["messages"][3]["tool_calls"] = [
                {"id": "1" if n % 8 else None, "function": function}
            ]
    path = write_records(root / "a.jsonl", records)
    if suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path := root / "a.parquet")
    return str(path), spelling_tokenizer(root / "t", chat_template=template)
