"""Run an LLM turn so that it can be trusted and stopped.

Begin with `open_runtime`, `open_asyncio_runtime` or `open_sync_runtime`, or with `connect` for a gateway. The
public API is the names in `__all__`, and in `turnward.testing`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from turnward import testing as testing
    from turnward._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name == "testing":
            return import_module("turnward.testing")
        _load_the_api()
        if name not in globals():
            raise AttributeError(f"module 'turnward' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        _load_the_api()
        return sorted({*globals(), "testing"})

    def _load_the_api() -> None:
        """On first use, so that the `turnward` command loads only what it needs."""
        api = import_module("turnward._api")
        for name in api.__all__:
            globals().setdefault(name, getattr(api, name))  # A program's test may have put a mock there.
        globals().setdefault("__all__", [*api.__all__, "testing"])
