"""Two swarm peers tune a real chat model on conversations, and transformers runs the export.

python -m scripts.tune_chat_model [--out runs/chat]

The conversations teach one way of answering. The script fails unless the loss on held-out answers
falls, and the export answers a new request and then stops. It needs the `parity` extra and 12 GB.
"""

import itertools
import json
import random
import subprocess
import sys
from pathlib import Path

import tyro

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


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    out: Path = Path("runs/chat"),
    rounds: int = 3,
    sync_every: int = 3,
) -> None:
    write_conversations(data := out / "conversations")
    flags = f"--peers 2 --steps {rounds * sync_every} --sync-every {sync_every} "
    flags += "--data.sequence-length 48 --data.batch-size 2 --inner.learning-rate 5e-4 "
    flags += "--inner.warmup-steps 0 --log.eval-every 0 --log.eval-sequences 2 "
    flags += "--log.sample-tokens 0"
    places = "--init", model, "--data.path", data, "--out", out / "swarm"
    sparseloco("swarm", "demo", *places, *flags.split())
    if not (export := out / "export").exists():
        sparseloco("export", out / "swarm/store", "--out", export)
    before, after = answer_loss(model, data), answer_loss(export, data)
    reply, stopped = reply_of(export)
    print(f"Loss on held-out answers: {before:.3f} before, {after:.3f} after.")
    print(f"In transformers the export says {reply!r}, and {'stops' if stopped else 'goes on'}.")
    if not (after < before and stopped):
        raise SystemExit(1)


if __name__ == "__main__":
    tyro.cli(main)
