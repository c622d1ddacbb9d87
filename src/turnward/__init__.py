"""Run an LLM turn so that it can be trusted and stopped. The public API is listed in `_api.py`.

It is imported when one of its names is first used, so that the `turnward` command loads only what it needs.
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
        api = import_module("turnward._api")
        globals().update({name: getattr(api, name) for name in api.__all__})
        globals()["__all__"] = [*api.__all__, "testing"]
