"""The example in `examples/chat`, with its own settings, in real Chromium."""

import runpy
from contextlib import asynccontextmanager
from socket import create_server

import pytest
import trio
import uvicorn
from playwright.sync_api import expect

from tests.browser import PHONE, browse, fits, type_into
from tests.support import HANG, LOOP, MASTER, ROOT, server_error
from turnward.runtime.core.node import open_node
from turnward.runtime.doors.gateway.access import Access
from turnward.runtime.doors.gateway.server import gateway_on
from turnward.runtime.settings import sources
from turnward.testing import Reply, ScriptedUpstream

pytestmark = pytest.mark.service
EXAMPLE = ROOT / "examples/chat"
LONG = "\n".join(f"{number**3:x} is {number * 7919 % 1000:o}." for number in range(40, 160))


@asynccontextmanager
async def chat(monkeypatch, *replies):
    """Yields the service's URL, its reminders, and a function that starts the gateway."""
    listener = create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    reserved = trio.socket.socket()  # It refuses connections until it listens.
    await reserved.bind(("127.0.0.1", 0))
    monkeypatch.setenv("TURNWARD_TOKEN", MASTER)
    monkeypatch.setenv("GATEWAY_URL", f"http://127.0.0.1:{reserved.getsockname()[1]}")
    service = runpy.run_path(str(EXAMPLE / "service.py"))
    server = uvicorn.Server(uvicorn.Config(service["app"], log_config=None, ws="none"))

    async with ScriptedUpstream(*replies).serve() as base_url, trio.open_nursery() as nursery:
        own = {"base_url": base_url, "model": "m", "allowed_origins": [url]}
        settings = sources.load(own, file=EXAMPLE / "turnward.toml").settings
        async with open_node(settings) as node:
            stop = trio.Event()

            async def serve(task_status):
                reserved.listen()
                async with gateway_on(node, [reserved], Access(settings, "127.0.0.1", node.admin.tenants)):
                    task_status.started()
                    await stop.wait()

            nursery.start_soon(trio.to_thread.run_sync, server.run, [listener])
            try:
                yield url, service["reminders"], lambda: nursery.start(serve)
            finally:
                server.should_exit = True
                stop.set()
    reserved.close()


def send(page, text):
    type_into(page.get_by_label("Message"), text)
    page.get_by_role("button", name="Send").click()


async def test_it_asks_for_approval_takes_barge_in_and_remembers(monkeypatch):
    def visit(page):
        claims = []
        page.on(
            "request",
            lambda request: claims.append(request.post_data_json) if "remind" in request.url else None,
        )
        send(page, "Remind me")
        page.get_by_role("button", name="Allow").click()
        expect(page.locator("li small").last).to_have_text("Reminder saved.")
        expect(page.locator("li p").last).to_contain_text(f"One moment.\n\n{LONG[:20]}")
        type_into(page.get_by_label("Message"), "Enough")
        page.keyboard.press("Enter")
        expect(page.locator("li p").last).to_have_text("Fine")
        heard = page.locator("li p").all_inner_texts()
        assert 30 <= len(heard[1]) < len(LONG)
        assert (heard[1].count("\n") > 2, fits(page)) == (True, True)
        expect(page.locator("li b")).to_have_text(["You", "Assistant", "You", "Assistant"])
        page.reload()
        expect(page.locator("li p")).to_have_text(heard)
        expect(page.locator("li small")).to_have_text("Reminder saved.")
        direct = [{"text": "free"}, {"turn": "t", "id": "call_0", "text": "free"}, claims[0]]
        assert [page.request.post(f"{url}/reminders", data=body).status for body in direct] == [422, 404, 404]

    remind = Reply("One moment.", tool_calls=[("remind", {"text": "tea"})])
    async with chat(monkeypatch, remind, LONG, "Fine") as (url, reminders, start_the_gateway):
        await start_the_gateway()
        await browse(url, visit, viewport=PHONE)
    assert list(reminders.values()) == [["tea"]]


async def test_it_says_in_plain_words_what_went_wrong_and_loses_no_message(monkeypatch):
    def visit(page):
        notice = page.get_by_role("status")
        expect(notice).to_contain_text("not available")
        trio.from_thread.run(start_the_gateway)
        expect(notice).to_be_empty()
        send(page, "One")
        expect(notice).to_contain_text("Please try again")
        expect(page.get_by_label("Message")).to_have_value("One")
        assert "sk-secret" not in page.content()
        page.get_by_role("button", name="Send").click()
        expect(page.locator("li small").last).to_contain_text("repeat itself")
        send(page, "Two")
        expect(page.locator("li p").last).to_have_text("Thinking")

        second = page.context.new_page()
        second.goto(url)
        send(second, "Three")
        expect(second.locator("li p").last).to_have_text("Fine")
        expect(page.locator("li small").last).to_have_text("Interrupted from another tab.")

    replies = server_error("No model for sk-secret"), LOOP, HANG, "Fine"
    async with chat(monkeypatch, *replies) as (url, _, start_the_gateway):
        await browse(url, visit)
