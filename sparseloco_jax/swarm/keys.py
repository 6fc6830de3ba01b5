"""Ed25519 keys. A peer's name in the store is its public key in hexadecimal."""

import os
import re
from pathlib import Path

import filelock
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.errors import UserError


def default_path() -> Path:
    config = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return Path(config) / "sparseloco" / "key.pem"


class Key:
    """A private key, which never shows itself."""

    def __init__(self, private: Ed25519PrivateKey | None = None) -> None:
        self._private = private or Ed25519PrivateKey.generate()
        self.public = self._private.public_key().public_bytes_raw().hex()

    def __repr__(self) -> str:
        return f"Key(public={self.public})"

    def sign(self, message: bytes) -> str:
        return self._private.sign(message).hex()

    @classmethod
    def load(cls, path: Path | str | None = None, *, make: bool = False) -> "Key":
        """Reads a key file. With `make`, writes a new one, for its owner only, if there is none."""
        path = default_path() if path is None else Path(path).expanduser()
        try:
            if make and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                with filelock.FileLock(path.with_name(f".{path.name}.lock")):
                    if not path.exists():
                        write_atomically(path, cls()._pem(), mode=0o600)
            private = serialization.load_pem_private_key(_as_ascii(path.read_bytes()), None)
        except OSError as error:
            raise UserError(f"Cannot use the key file {path}: {error.strerror}.") from None
        except (ValueError, TypeError, UnsupportedAlgorithm):
            private = None
        if not isinstance(private, Ed25519PrivateKey):
            raise UserError(
                f"{path} is not an unencrypted Ed25519 private key in PEM form. Make one with: "
                "sparseloco swarm keygen --key NEW_FILE"
            )
        return cls(private)

    def _pem(self) -> bytes:
        return self._private.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )


def _as_ascii(pem: bytes) -> bytes:
    """A key that was copied through Windows may have gained a byte-order mark, or be UTF-16."""
    return pem.decode("utf-16" if pem[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").encode()


def parse_public(text: str) -> str:
    key = text.strip().lower()
    if not re.fullmatch("[0-9a-f]{64}", key):
        # Not echoed: it may be a private key, pasted by mistake.
        raise UserError(
            "A public key is 64 hexadecimal digits. `sparseloco swarm keygen` prints it on the "
            "peer's machine."
        )
    return key


def verifies(public: str, message: bytes, signature: str) -> bool:
    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(public))
        key.verify(bytes.fromhex(signature), message)
    except (InvalidSignature, ValueError):
        return False
    return True
