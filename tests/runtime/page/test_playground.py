"""The playground, the browser client and the example, in real Chromium."""

import re
import shutil
import threading
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import pytest
import trio
from playwright.sync_api import expect

import turnward
from tests.browser import (
    LONG,
    PHONE,
    a_verifier_that_waits,
    ask,
    browse,
    choose,
    fits,
    relaying,
    type_into,
    wait_for_a_poll,
    wait_until_at_its_end,
)
from tests.support import (
    LOOP,
    ending,
    eventually,
    examples,
    gateway,
    last_conversation,
    listening,
    tcp,
    unavailable,
    web,
)
from turnward.testing import Reply, ScriptedUpstream

pytestmark = pytest.mark.service
RICH = "# Title\n\n<b>bold</b> ![x](http://pictures.invalid/x.png) [y](javascript:1)\n\n```\nprint(1)\n```"


async def test_the_result_comes_first_rendered_and_a_conversation_goes_on():
    def visit(page):
        first = ask(page, "best")
        expect(first).to_contain_text("so far")
        seen.set()
        result = first.locator(".result")
        expect(result).to_contain_text("Not verified 0.79")
        expect(result.locator(".markdown h1")).to_have_text("Title")
        expect(result.locator("pre code")).to_have_css("font-family", re.compile("monospace"))
        assert page.locator("main img, .text b, [href^=javascript]").count() == 0
        winner = first.locator(".candidate.good h3").inner_text()
        expect(result.locator(".reason")).to_contain_text(f"{winner} ranked first")
        expect(first.locator(".candidate.bad")).to_contain_text("Loop cut · cycle")
        expect(first.locator(".candidates")).to_contain_text("Cut by the output limit")
        assert result.bounding_box()["y"] < first.locator(".candidates").bounding_box()["y"]
        assert fits(page)
        page.get_by_label("Check: four").click()
        expect(ask(page, "vote", "And 2 + 2?").locator(".result")).to_contain_text(
            re.compile("Passed the checks.*Votes: 2", re.DOTALL)
        )

    replies = LOOP, Reply("Half", finish_reason="length"), RICH, "4"
    upstream = ScriptedUpstream(*replies, judge=lambda text: 0.797)
    seen = threading.Event()
    options = {"reasoning": False, "scale": "yes_no", "concurrency": 1}
    async with (
        a_verifier_that_waits(upstream, lambda asked: len(asked) > 1 and not seen.is_set()) as verifier,
        gateway(upstream, verifier=verifier | options, checks={"four": "grep -q 4"}) as door,
    ):
        await browse(door.url, visit, "#playground", viewport=PHONE)
    assert last_conversation(upstream) == ["Why?", RICH, "And 2 + 2?"]


async def test_with_the_verifier_down_nothing_wins_and_failures_show():
    def visit(page):
        graded = ask(page, "best")
        expect(graded.locator(".result")).to_contain_text("Not graded")
        assert graded.get_by_text("Winner").count() == 0
        agent = ask(page, "agent", "Check it")
        expect(agent.locator(".call")).to_contain_text(re.compile(r'Failed.*"problem".*Error: '))
        expect(agent.locator(".curve")).to_contain_text("Step 1: not scored.")

    call = Reply(tool_calls=[("verifier_select", {"problem": "?", "candidates": ["a", "b"]})])
    async with gateway(ScriptedUpstream("a", "b", "c", call, "Done", verifier=Reply(status=401))) as door:
        await browse(door.url, visit, "#playground")


async def test_waiting_and_a_silent_network_show_and_scrolling_is_left_alone():
    def visit(page):
        exchange = ask(page, "plain")
        text = exchange.locator(".text")
        wait_until_at_its_end(text)
        page.set_viewport_size(PHONE | {"height": 400})
        wait_until_at_its_end(text)
        expect(exchange).to_contain_text("Waiting for the model")
        for height in (800, 400):
            page.set_viewport_size(PHONE | {"height": height})
            page.evaluate("new Promise((drawn) => requestAnimationFrame(() => requestAnimationFrame(drawn)))")
        wait_until_at_its_end(text)
        place = text.evaluate("node => node.scrollTop -= 4")
        wait_for_a_poll(page)
        assert text.evaluate("node => node.scrollTop") == place
        text.evaluate("node => node.scrollTop = 0")
        wait_for_a_poll(page)
        assert text.evaluate("node => node.scrollTop") == 0
        cut_off.set()
        expect(exchange).to_contain_text("The connection was lost")
        page.locator("#stop").click()
        expect(exchange).to_contain_text("The stop is sent on reconnecting")
        cut_off.clear()
        expect(exchange).to_contain_text("Cancelled")

    cut_off = threading.Event()
    upstream = ScriptedUpstream(Reply(LONG, delay=0.004, hang=True))
    async with (
        gateway(upstream, guard={"enabled": False}) as door,
        listening(relaying(partial(tcp, door.url), cut_off.is_set)) as url,
    ):
        await browse(url, visit, "#playground")
        assert upstream.open == 0


NGINX = """daemon off; master_process off; pid nginx.pid; events {}
http { access_log off; client_body_temp_path a; proxy_temp_path a; fastcgi_temp_path a; uwsgi_temp_path a;
  scgi_temp_path a;
  server { listen unix:nginx.sock ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem;
    location / { proxy_pass %s; proxy_http_version 1.1; proxy_buffering off; proxy_set_header Host $http_host;
      proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection $http_connection; } } }"""


@asynccontextmanager
async def behind_nginx(url):
    if not (nginx := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")):
        unavailable("nginx is not installed")
    certify = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    await trio.run_process([*certify.split(), "-addext", "subjectAltName=IP:127.0.0.1"], capture_stderr=True)
    Path("nginx.conf").write_text(NGINX % url)
    child = await trio.lowlevel.open_process([nginx, "-p", Path.cwd(), "-c", "nginx.conf", "-e", "errors"])
    try:  # nginx cannot pick a free port, so a relay stands before its socket.
        await eventually(trio.Path("nginx.sock").exists)
        async with listening(relaying(partial(trio.open_unix_socket, "nginx.sock"))) as front:
            yield front.replace("http", "https")
    finally:
        child.kill()
        await child.wait()


async def test_logging_in_and_out_and_streaming_behind_a_tls_proxy(monkeypatch):
    def visit(page):
        for token in ("wrong", "t0ken"):
            with page.expect_navigation():
                type_into(page.get_by_label("token"), token)
                page.keyboard.press("Enter")
        expect(ask(page, "plain")).to_contain_text(re.compile("Completed.*Mercury"))
        assert [cookie["secure"] for cookie in page.context.cookies()] == [True]
        page.get_by_role("button", name="Log out").click()
        expect(page.get_by_label("token")).to_be_visible()

    async with gateway(ScriptedUpstream("Mercury"), token="t0ken") as door, behind_nginx(door.url) as url:
        await browse(url, visit, "#playground", ignore_https_errors=True)
        route = {"base_url": f"{url}/v1", "model": "m", "api_key": "t0ken", "limits": {"retries": 0}}
        async with turnward.open_runtime(**route) as rt:
            assert "CERTIFICATE_VERIFY_FAILED" in (await ending(rt, "Why?")).error.message
        monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
        async with turnward.open_runtime(**route) as rt:
            assert [(await ending(rt, "Why?")).text for _ in range(2)] == ["Mercury"] * 2


async def test_the_browser_example_of_the_docs():
    def visit(page):
        [example] = examples("docs/protocol.md", "html")
        page.set_content(example.replace("http://127.0.0.1:8765", door.url).replace("TENANT_TOKEN", token))
        expect(page.locator("#answer")).to_have_text("Mercury [completed]")

    async with gateway(ScriptedUpstream("Mercury"), token="t0ken") as door, web(door.url) as http:
        token = (await http.post("/api/tokens", json={"tenant": "a"}, headers={"x-api-key": "t0ken"})).json()[
            "token"
        ]
        await browse(door.url, visit, "api/health")


async def test_enter_begins_a_new_line_and_control_enter_asks():
    def visit(page):
        choose(page.get_by_label("Mode"), "plain")
        type_into(page.get_by_label("question"), "Why?\nBe brief.")
        page.keyboard.press("Control+Enter")
        expect(page.locator(".exchange")).to_contain_text("Because.")

    async with gateway(upstream := ScriptedUpstream("Because.")) as door:
        await browse(door.url, visit, "#playground")
    assert last_conversation(upstream) == ["Why?\nBe brief."]
