"""The character vocabulary in nanoGPT's meta.pkl, read without unpickling it."""

import json
import pickletools
from pathlib import Path

from sparseloco_jax.data.formats.tokenizer_files import TokenizerFiles
from sparseloco_jax.data.tokenizer import HuggingFaceTokenizer, Tokenizer
from sparseloco_jax.errors import UserError

META = "meta.pkl"
_MAX_BYTES = 2**23
_STRUCTURE = {"PROTO", "FRAME", "EMPTY_DICT", "MARK", "SETITEM", "SETITEMS", "STOP"}


def _scalars(content: bytes) -> list[int | str]:
    """The numbers and strings of a pickle of plain dicts, in order. Nothing in it is run."""
    scalars: list[int | str] = []
    memo: dict[int, int | str] = {}
    for opcode, argument, _ in pickletools.genops(content):
        if opcode.name == "MEMOIZE" or opcode.name.endswith("BINPUT"):
            memo[len(memo)] = scalars[-1] if scalars else ""
        elif opcode.name.endswith("BINGET"):
            scalars.append(memo[int(argument or 0)])
        elif argument is not None and ("BININT" in opcode.name or "BINUNICODE" in opcode.name):
            scalars.append(argument)
        elif opcode.name not in _STRUCTURE:
            raise ValueError(f"it holds more than numbers and text: {opcode.name}")
    return scalars


def character_tokenizer(path: Path) -> Tokenizer:
    """One token for each character of the table `itos`."""
    try:
        with open(path, "rb") as file:
            scalars = _scalars(file.read(_MAX_BYTES))
        size, at = int(scalars[scalars.index("vocab_size") + 1]), scalars.index("itos") + 1
        table = scalars[at : at + 2 * size]
        vocab = dict(zip(table[1::2], table[::2], strict=True))
        single = all(isinstance(character, str) and len(character) == 1 for character in vocab)
        if not single or len(vocab) != size or set(vocab.values()) != set(range(size)):
            raise ValueError("its itos is no table of characters")
    except (OSError, ValueError, LookupError) as error:
        raise UserError(
            f"Cannot read {path} as nanoGPT's vocabulary ({error}). Move it away and name the "
            "tokenizer with --data.tokenizer, or train on the text itself."
        ) from error
    model = {"type": "BPE", "vocab": vocab, "merges": []}
    definition = json.dumps({"version": "1.0", "decoder": {"type": "Fuse"}, "model": model})
    return HuggingFaceTokenizer(str(path), TokenizerFiles(definition))
