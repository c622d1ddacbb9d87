"""Settings changed at run time. They live in the ledger, by dotted key, and win over flags and files."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from turnward.actors.ledger import Ledger
from turnward.criteria import library
from turnward.protocol.codec import drop_none, patched
from turnward.protocol.errors import TurnwardError
from turnward.protocol.options import AT_RUN_TIME, offered
from turnward.protocol.settings import Patch, Section, Settings
from turnward.runtime.settings.keys import all_keys, flatten, nested, run_time_keys

_SECTIONS = tuple(
    f"{name}."
    for name, option in offered(Settings, AT_RUN_TIME).items()
    if isinstance(option.default, Section)
)
"""Those that may change as a whole."""
MAX_VALUE_CHARS = 200_000

log = logging.getLogger("turnward")


class Overrides:
    """The settings in force: those that the process started with, and over them the changes in the ledger."""

    def __init__(
        self, base: Settings, ledger: Ledger, check: Callable[[Settings], None], on_change: Callable[[], None]
    ) -> None:
        """`check` raises for a change that is valid in itself, but that this process cannot honour."""
        self.problem: str | None = None
        self._base = base
        self._current = base
        self._ledger = ledger
        self._check = check
        self._on_change = on_change
        ledger.when_adopted("config", self._reload)

    def settings(self) -> Settings:
        return self._current

    def changes(self) -> Mapping[str, Any]:
        return self._ledger.rows("config")

    def change(self, patch: Patch) -> None:
        held = self._ledger.rows("config")
        changes = _by_key(held, patch)
        self._check(_applied(self._base, drop_none(**{**held, **changes})))
        for key, value in changes.items():
            if value is not None:
                self._ledger.put("config", key, value)
            elif key in held:
                self._ledger.delete("config", key)
        self._reload()

    def _reload(self) -> None:
        try:
            self._current = _applied(self._base, self._ledger.rows("config"))
            self.problem = None
        except TurnwardError as error:
            self.problem = f"The stored settings are not in force: {error}"
            log.error("the stored settings are invalid", extra={"cause": str(error)})
        self._on_change()


def _applied(base: Settings, overrides: Mapping[str, Any]) -> Settings:
    for key in overrides:
        if key not in run_time_keys() and not key.startswith(_SECTIONS):
            raise TurnwardError("bad_setting", f"`{key[:80]}` is not a setting that can change at run time.")
    settings = patched(base, nested(overrides))
    if "verify.criteria" in overrides:
        library.load(settings.verify.criteria, paths=False)
    return settings


def _by_key(overrides: Mapping[str, Any], patch: Patch) -> dict[str, Any]:
    """The patch by dotted key. A null takes a change back."""
    changes = flatten(patch)
    for section in [key for key, value in changes.items() if value is None and f"{key}." in _SECTIONS]:
        del changes[section]
        changes = {key: None for key in overrides if key.startswith(f"{section}.")} | changes
    if len(repr(changes)) > MAX_VALUE_CHARS:
        raise TurnwardError("too_large", f"A patch may hold {MAX_VALUE_CHARS} characters.")
    if unknown := changes.keys() - set(all_keys()):
        raise TurnwardError("bad_setting", f"There is no setting `{min(unknown)[:80]}`.")
    return changes
