"""Returns freed memory to the system.

glibc keeps freed blocks of up to 32 MB, for each thread apart. A host's shards and parts are often
that small, and without this it would hold several times their size.
"""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
