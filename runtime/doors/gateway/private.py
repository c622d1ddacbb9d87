"""A gateway that is only a proxy, for one child process."""

import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from starlette.datastructures import MutableHeaders
from starlette.routing import Route

from turnward.protocol.settings import Settings
from turnward.protocol.tenancy import OPERATOR, Grant
from turnward.runtime.core.node import Node
from turnward.runtime.doors.gateway.access import Access
from turnward.runtime.doors.gateway.http import Refusal
from turnward.runtime.doors.gateway.server import open_gateway
from turnward.runtime.doors.proxy.endpoints import Proxy
from turnward.runtime.doors.proxy.paths import proxy_paths
from turnward.runtime.doors.proxy.side_routes import SideRoutes
from turnward.runtime.doors.proxy.vendors import OWN_URLS, Vendors


class _ByPath(Access):
    """The child sends its own key, so what lets it in is a secret in its base URL."""

    def __init__(self, prefix: str) -> None:
        super().__init__(Settings(), "127.0.0.1")
        self._prefix = prefix

    def check(self, method: str, path: str, headers: MutableHeaders) -> Grant:
        if not secrets.compare_digest(path[: len(self._prefix)].encode(), self._prefix.encode()):
            raise Refusal("not_found", "There is no such route.")
        return OPERATOR


@asynccontextmanager
async def open_private_proxy(node: Node, before: Mapping[str, str] | None) -> AsyncIterator[dict[str, str]]:
    """A gateway that is only a proxy, for one child process.

    It yields the child's base URLs. They lead to our own server, or to where they led `before`.
    """
    prefix = f"/{secrets.token_hex(12)}"
    vendors = Vendors(before) if before else None

    def routes(proxy: Proxy, side: SideRoutes) -> list[Route]:
        return [vendors.path(prefix, proxy, side)] if vendors else proxy_paths(proxy, side, prefix)

    async with open_gateway(node, "127.0.0.1", 0, routes, _ByPath(prefix)) as gateway:
        root = gateway.url + prefix
        if vendors and before:
            yield {name: root + vendors.path_for(name) for name in before}
        else:
            yield dict.fromkeys(OWN_URLS, f"{root}/v1") | {"ANTHROPIC_BASE_URL": root}
