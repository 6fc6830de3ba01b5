"""Compiles a preset's whole round for H100s, on a machine that has no GPU.

    pip install ".[cuda]"
    unshare -rn python scripts/compile_for_gpu.py llama-8b [--cards 32] [flags]

Nothing is run: every figure is the compiler's, and leaves out cuDNN's and NCCL's own memory. The
other flags are those of `sparseloco train`. Without `--cards`, each replica gets a node of eight,
except in llama-512m (one card), qwen3-30b-a3b (four nodes) and llama-70b (eight nodes). Set
SPARSELOCO_HLO to a directory to keep the compiled program's text.
"""

import argparse

from compiling import cards, rounds

from sparseloco_jax.cli.settings import parse_config
from sparseloco_jax.errors import UserError

CARDS_OF_A_REPLICA = {"llama-512m": 1, "llama-70b": 64, "qwen3-30b-a3b": 32}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("preset", help="a preset's name, or a TOML file")
    parser.add_argument("--cards", type=int, help="of all replicas together")
    args, flags = parser.parse_known_args()
    if args.cards is not None and args.cards < 1:
        parser.error("--cards must be at least 1")
    try:
        config = parse_config([args.preset, *flags], "train")
        count = args.cards or config.replicas * CARDS_OF_A_REPLICA.get(args.preset, cards.IN_A_NODE)
        job = rounds.Job(args.preset, config, f"{count} × H100", cards.h100s(count), cards.MEMORY)
        rounds.print_table([job])
    except UserError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
