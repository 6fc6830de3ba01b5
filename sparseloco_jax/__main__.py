"""`python -m sparseloco_jax` is the `sparseloco` command."""

from sparseloco_jax.cli import main

if __name__ == "__main__":
    main()
