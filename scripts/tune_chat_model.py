"""Two swarm peers tune a real chat model on conversations, and transformers runs the export.

python -m scripts.tune_chat_model [--out runs/chat] [--ranks 16 0]

They do so with an adapter of each rank, where 0 tunes all weights, and the script measures what
that costs. The conversations teach one way of answering. It fails unless the loss on held-out
answers falls, the export answers a new request and then stops, and peft computes our logits with
the adapter. It needs the `parity` extra, Linux and 12 GB.
"""

import itertools
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import tyro

from sparseloco_jax import models
from sparseloco_jax.cli.saved import load_saved
from sparseloco_jax.training.storage import folder

GOODS = ["apples", "bolts", "candles", "drums", "fuses", "gloves", "hinges", "lamps", "ropes"]
HELD_OUT = 12
SYSTEM = {"role": "system", "content": "You keep a stock book."}


def request(count: int, goods: str) -> list[dict[str, str]]:
    return [SYSTEM, {"role": "user", "content": f"We got {count} {goods}."}]


def write_conversations(folder: Path) -> None:
    pairs = list(itertools.product(range(2, 30), GOODS))
    random.Random(0).shuffle(pairs)
    folder.mkdir(parents=True, exist_ok=True)
    for split, some in {"validation": pairs[:HELD_OUT], "train": pairs[HELD_OUT:]}.items():
        with open(folder / f"{split}.jsonl", "w") as file:
            for count, goods in some:
                answer = {"role": "assistant", "content": f"Booked: {goods}, plus {count}."}
                print(json.dumps({"messages": [*request(count, goods), answer]}), file=file)


def sparseloco(*words: object, quiet: bool = False) -> str:
    command = [sys.executable, "-m", "sparseloco_jax", *map(str, words)]
    output = subprocess.PIPE if quiet else None
    return subprocess.run(command, check=True, stdout=output, text=True).stdout


def peak_memory(*words: object) -> int:
    """Runs a command. Gives the most resident bytes that it, or any one of its children, had."""
    process = subprocess.Popen([sys.executable, "-m", "sparseloco_jax", *map(str, words)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(1)
    return 1024 * usage.ru_maxrss


def bytes_in(place: Path) -> int:
    return sum(path.stat().st_size for path in place.rglob("*") if path.is_file())


def gap_to_peft(store: Path, adapter: Path, base: str) -> tuple[float, float]:
    """The largest difference of our logits from peft's, with the adapter and without it."""
    import peft
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    tokens = tokenizer.apply_chat_template(request(41, "kettles"), return_tensors="pt").input_ids
    saved = load_saved(str(store))
    ours = jax.jit(lambda p: models.Decoder(saved.model, p)(tokens.numpy()))(saved.params)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    with torch.no_grad():
        without = theirs(tokens).logits.numpy()
        adapted = peft.PeftModel.from_pretrained(theirs, adapter)(tokens).logits.numpy()
    return float(np.abs(ours - adapted).max()), float(np.abs(ours - without).max())


def answer_loss(model: object, data: Path) -> float:
    flags = "--data", data / "validation.jsonl", "--sequence-length", 48, "--batch-size", HELD_OUT
    return json.loads(sparseloco("eval", model, *flags, "--json", quiet=True))["loss"]


def reply_of(export: Path) -> tuple[str, bool]:
    """To a request that was not trained on, and whether the model stopped by itself."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    model = transformers.AutoModelForCausalLM.from_pretrained(export)
    asked = tokenizer.apply_chat_template(
        request(41, "kettles"), add_generation_prompt=True, return_tensors="pt"
    )
    new = model.generate(**asked, max_new_tokens=40, do_sample=False)[0, asked.input_ids.shape[1] :]
    return tokenizer.decode(new), len(new) < 40 and new[-1] == tokenizer.eos_token_id


def tune(model: str, data: Path, out: Path, rank: int, flags: list[str]) -> float:
    """Gives the loss on held-out answers. A run that is resumed reports too little memory."""
    swarm, store, export = out / "swarm", out / "swarm/store", out / "export"
    places = "--init", model, "--data.path", data, "--out", swarm
    # So few steps need ten times the default rates.
    own = "--lora.rank", rank, "--inner.learning-rate", 5e-3 if rank else 5e-4
    memory = peak_memory("swarm", "demo", *places, *own, *flags)
    records = folder.read_metrics(peer := swarm / "peer-0")
    costs = {
        "Sent by a peer in a round": np.mean([record["bytes_sent"] for record in records]),
        "Memory of the largest process": memory,
        "A checkpoint": bytes_in(peer / f"checkpoints/{len(records)}"),
        "A snapshot": bytes_in(store / "snapshots/0"),
        "Frozen weights": bytes_in(peer / "checkpoints/frozen"),
    }
    print(f"Rank {rank}:", *(f"{name}: {x / 1e6:,.3f} MB" for name, x in costs.items()), sep="\n  ")
    if not export.exists():
        sparseloco("export", store, "--out", export)
    reply, stopped = reply_of(export)
    print(f"In transformers the export says {reply!r}, and {'stops' if stopped else 'goes on'}.")
    if rank and not (out / "adapter").exists():
        sparseloco("export", store, "--out", out / "adapter", "--adapter")
    gap, effect = gap_to_peft(store, out / "adapter", model) if rank else (0, 1)
    if rank:
        print(f"Our logits are within {gap:.1e} of peft's, and {effect:.2g} from the base model's.")
    if not (stopped and gap < 1e-3 < effect):
        raise SystemExit(1)
    return answer_loss(export, data)


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    out: Path = Path("runs/chat"),
    ranks: tuple[int, ...] = (16, 0),
    peers: int = 2,
    rounds: int = 3,
    sync_every: int = 3,
) -> None:
    write_conversations(data := out / "conversations")
    flags = f"--peers {peers} --steps {rounds * sync_every} --sync-every {sync_every} "
    flags += "--data.sequence-length 48 --data.batch-size 2 --inner.warmup-steps 0 "
    flags += "--log.eval-every 0 --log.eval-sequences 2 --log.sample-tokens 0"
    for rank in ranks:
        after = tune(model, data, out / f"rank-{rank}", rank, flags.split())
        before = answer_loss(model, data)
        print(f"Loss on held-out answers: {before:.3f} before, {after:.3f} after.")
        if not after < before:
            raise SystemExit(1)


if __name__ == "__main__":
    tyro.cli(main)
