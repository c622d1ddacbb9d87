"""A gateway that is only a proxy, for one run or one of its attempts."""

import secrets
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

from starlette.datastructures import MutableHeaders

from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Settings
from turnward.protocol.tenancy import OPERATOR, Grant
from turnward.runtime.core.node import Node
from turnward.runtime.doors.gateway.access import Access
from turnward.runtime.doors.gateway.http import Refusal
from turnward.runtime.doors.gateway.server import gateway_on, listen, url_of
from turnward.runtime.doors.proxy.completions import Proxy
from turnward.runtime.doors.proxy.private import Vendors
from turnward.runtime.doors.proxy.routes import SideRoutes, proxy_paths
from turnward.runtime.flows.live_run import RunPart
from turnward.runtime.runs.agents.shims import bypasses
from turnward.runtime.runs.destinations import Destinations
from turnward.runtime.runs.run import Run
from turnward.runtime.runs.side_requests import SideRequests
from turnward.runtime.runs.ways import Ways
from turnward.runtime.settings.secrets import KnownSecrets


class _ByPath(Access):
    """The command sends its own key, so what lets it in is a secret in its base URL."""

    def __init__(self, prefix: str, known: KnownSecrets) -> None:
        super().__init__(Settings(), "127.0.0.1")
        self._prefix = prefix
        self._known = known

    def check(self, method: str, path: str, headers: MutableHeaders) -> Grant:
        if not secrets.compare_digest(path[: len(self._prefix)].encode(), self._prefix.encode()):
            raise Refusal("not_found", "There is no such route.")
        self._known.note_headers(headers)
        return OPERATOR


@asynccontextmanager
async def open_private_proxy(
    node: Node, run: Run, part: RunPart, within: Path | None = None
) -> AsyncIterator[Destinations]:
    """Yields what points a command at it. Every request that it takes belongs to that part of the run."""
    to_our_server = bool(node.settings.base_url)
    prefix = f"/{secrets.token_hex(12)}"
    proxy = Proxy(node.turns, node.aliases, part)
    side = SideRoutes(SideRequests(node.upstream, part), node.admin.settings, node.aliases)
    with ExitStack() as stack:
        listeners = [stack.enter_context(sock) for sock in await listen("127.0.0.1", 0)]
        ways = Ways(url_of(listeners) + prefix, _own_folder(stack, within), to_our_server)
        destinations = Destinations(ways, must_guard=run.record.limits.bound_spending)
        if to_our_server:  # opencode takes Anthropic's base URL to have the version in it.
            routes = [*proxy_paths(proxy, side, f"{prefix}/v1"), *proxy_paths(proxy, side, prefix)]
        else:
            routes = [Vendors(proxy, side, destinations, node.settings).route(prefix)]
        try:
            async with gateway_on(node, listeners, _ByPath(prefix, node.admin.secrets), routes):
                yield destinations
        finally:
            for words in bypasses(ways):
                run.recorder.warn(words)


def _own_folder(stack: ExitStack, within: Path | None) -> Path:
    try:
        folder = tempfile.TemporaryDirectory(prefix="turnward-", dir=within, ignore_cleanup_errors=True)
    except OSError as error:
        raise TurnwardError("bad_setting", f"A run needs a temporary folder. Set TMPDIR. {error}") from None
    return Path(stack.enter_context(folder))
