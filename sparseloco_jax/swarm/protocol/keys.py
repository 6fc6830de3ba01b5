"""Ed25519 keys. A peer's name in the store is its public key in hexadecimal."""

import re

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from sparseloco_jax.errors import UserError


class Key:
    """A private key, which never shows itself."""

    def __init__(self, private: Ed25519PrivateKey | None = None) -> None:
        self._private = private or Ed25519PrivateKey.generate()
        self.public = self._private.public_key().public_bytes_raw().hex()

    def __repr__(self) -> str:
        return f"Key(public={self.public})"

    def sign(self, message: bytes) -> str:
        return self._private.sign(message).hex()

    def pem(self) -> bytes:
        return self._private.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )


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
