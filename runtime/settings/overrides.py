"""What is laid over the settings that the process started with: changes at run time, and a turn's own
options.

Changes at run time live in the ledger, by dotted key, and win over flags and files.
"""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from turnward.actors.ledger import Ledger
from turnward.criteria import library
from turnward.protocol.codec import drop_none, patched
from turnward.protocol.commands import Assessing, Generating, Invoke, Opening, Start
from turnward.protocol.errors import TurnwardError
from turnward.protocol.options import AT_RUN_TIME, PER_TURN, TO_SELECT, given_in, offered
from turnward.protocol.settings import Patch, Route, Section, Settings, VerifierSettings, VerifySettings
from turnward.protocol.tenancy import Grant
from turnward.runtime.settings.routing import keys_of
from turnward.runtime.settings.sources import all_keys, flatten, nested, run_time_keys

log = logging.getLogger("turnward")

_SECTIONS = tuple(
    f"{name}."
    for name, option in offered(Settings, AT_RUN_TIME).items()
    if isinstance(option.default, Section)
)
"""Those that may change as a whole."""
MAX_VALUE_CHARS = 200_000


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


_NO_SERVER = {name: getattr(Route(), name) for name in Route.__struct_fields__ if name != "model"}
_OF_A_REQUEST = ("model", "timeout_ms", "max_output_tokens")
"""The options that are the generator's in a turn that generates, and otherwise the verifier's."""


def section_patch(option: Patch | bool | None) -> Patch:
    """A section that is given as true or false is its `enabled` key."""
    if isinstance(option, bool):
        return {"enabled": option}
    return option or {}


def settings_for(base: Settings, command: Opening, route: Route | None, grant: Grant) -> Settings:
    """The turn's own options, laid over the runtime's settings."""
    own = given_in(command, _OF_A_REQUEST)
    if route:
        own |= keys_of(route)
    if route and route.base_url:
        base = _without_our_keys(base, command)
    if isinstance(command, Generating):
        return _for_generating(base, command, own)
    if isinstance(command, Invoke) and command.tool == "verify_answer":
        return replace(base, **own, verifier=_timed(base.verifier, command))
    # Here the verifier is the only model, so the options are its.
    if route and route.base_url:
        own.setdefault("model", base.verifier.model or base.model)
    elif _leaves_the_verifiers_server(command.model, base, grant):
        base = replace(base, verifier=replace(base.verifier, **_NO_SERVER))
    verifier = base.verifier
    if own.get("model") not in (None, verifier.model or base.model):
        verifier = replace(verifier, prices=None)  # They are another model's.
    return replace(base, verifier=patched(verifier, own))


def _for_generating(base: Settings, command: Generating, own: Patch) -> Settings:
    patched(base.guard, section_patch(command.guard))  # Only to refuse a bad one now. StreamGuard applies it.
    verify = verify_settings_with(base.verify, command.verify if isinstance(command.verify, dict) else {})
    track = base.track
    if isinstance(command, Start) and command.track is not None:
        track = patched(track, {"enabled": True} | section_patch(command.track))
    own = given_in(command, offered(Settings, PER_TURN)) | own
    return replace(base, **own, verify=verify, verifier=_timed(base.verifier, command), track=track)


def _timed(verifier: VerifierSettings, command: Opening) -> VerifierSettings:
    return replace(verifier, timeout_ms=command.timeout_ms or verifier.timeout_ms)


def _without_our_keys(base: Settings, command: Opening) -> Settings:
    """For a turn that names a server of its own. Nothing that we hold was given for that server."""
    keyless = {
        name: replace(route, api_key=None, api_key_env=None, headers={})
        for name, route in base.routes.items()
        if not route.base_url
    }
    verifier = base.verifier
    # A verifier with a server of its own keeps it, if it only judges what that other server writes.
    if not (verifier.base_url and isinstance(command, Generating)):
        verifier = replace(verifier, **_NO_SERVER)
    return replace(base, **_NO_SERVER, routes=base.routes | keyless, verifier=verifier)


def _leaves_the_verifiers_server(model: str | None, base: Settings, grant: Grant) -> bool:
    """Whether the model is on another server: a route is, and so is one that a token lists."""
    if model in base.routes:
        return True
    has_its_own = base.verifier.base_url not in (None, base.base_url)
    return has_its_own and grant.routes is not None and model not in (None, base.verifier.model)


def options_of(settings: Settings, command: Assessing) -> VerifySettings:
    """The options of a command whose candidates are given, so that nothing about drawing them applies."""
    own = given_in(command, offered(VerifySettings, TO_SELECT))
    return replace(settings.verify, accept=None, refine=False, **own)


def verify_settings_with(base: VerifySettings, patch: Patch) -> VerifySettings:
    """The `verify` settings with a patch. Unless that gives `n`, it grows to let each of `models` answer."""
    options = patched(base, patch)
    return options if "n" in patch else replace(options, n=max(options.n, len(options.models)))
