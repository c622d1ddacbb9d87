"""Making one process fit to carry many connections."""

import ctypes
import gc
import logging
import resource
import sys

from msgspec.structs import replace

from turnward.protocol.settings import Settings

SPARE_DESCRIPTORS = 160
"""For the store, checks, and connections that are being refused."""
_M_MMAP_THRESHOLD = -3


def fitted(settings: Settings) -> Settings:
    """Raise the limit on open files. If it is still low, give settings that fit it: a turn takes two."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, 10_240 if hard == resource.RLIM_INFINITY else min(hard, 65_536))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    limits = settings.limits
    each = max(8, (soft - SPARE_DESCRIPTORS) // 2)
    if limits.connections + limits.requests <= 2 * each:
        return settings
    logging.getLogger("turnward").warning(
        "ulimit -n is low, so limits are lowered", extra={"connections": each}
    )
    lowered = replace(limits, connections=min(limits.connections, each), requests=min(limits.requests, each))
    return replace(settings, limits=lowered)


def tune_memory() -> None:
    gc.freeze()  # Otherwise each full collection walks every imported module, while all turns wait.
    gc.set_threshold(5_000, 10, 10)
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        # So that a request's body goes back to the system when it is freed.
        mallopt(_M_MMAP_THRESHOLD, 128 * 2**10)
