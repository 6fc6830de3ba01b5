"""`python train.py ...` is `sparseloco train ...`."""

import sys

from sparseloco_jax.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
