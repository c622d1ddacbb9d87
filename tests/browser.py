"""Real Chromium, beside a gateway."""

import re
import shutil
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

import trio
from playwright.sync_api import expect, sync_playwright

from tests.support import listening, socket, tcp, unavailable

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
LIGHT = ["--disable-gpu", "--disable-software-rasterizer"]
PHONE = {"width": 375, "height": 700}
LONG = "\n".join(f"{number**3:x} is {number * 7919 % 1000:o}." for number in range(40, 160))
COUNT_TONES = """{
  const start = OscillatorNode.prototype.start;
  window.tones = 0;
  OscillatorNode.prototype.start = function (...args) { window.tones++; start.apply(this, args); };
}"""


async def browse(url, visit, view="", **options):
    """Playwright is synchronous here, so it runs in a thread. No request may leave loopback."""
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not chromium:
        unavailable("Chromium is not installed")

    def run():
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium, args=QUIET + LIGHT)
            faults = []
            context = browser.new_context(**{"locale": "en-US", **options})
            context.set_default_timeout(15_000)
            expect.set_options(timeout=15_000)
            context.on("weberror", lambda error: faults.append(error.error))
            context.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request.url))
            context.add_init_script(COUNT_TONES)
            page = context.new_page()
            page.goto(f"{url}/{view}")
            try:
                visit(page)
            finally:
                browser.close()
                assert not faults, faults

    await trio.to_thread.run_sync(run)


def turn(door, **fields):
    """From the browser's thread."""

    async def run():
        async with socket(door.url) as client:
            await client.start(**fields)
            return await client.last()

    return trio.from_thread.run(run)


def wait_for_a_poll(page):
    """Until the page has read the gateway afresh, and has drawn what it read."""
    with page.expect_request("**/api/overview*") as asked:
        pass
    asked.value.response().finished()
    page.evaluate("new Promise((resolve) => setTimeout(resolve, 100))")


@contextmanager
def saving(page):
    with page.expect_response("**/api/config") as answer:
        yield
    assert answer.value.ok


def wait_until_at_its_end(box):
    is_there = "box => box.scrollTop > 0 && box.scrollHeight - box.scrollTop === box.clientHeight"
    box.page.wait_for_function(is_there, arg=box.element_handle())


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def type_into(field, text):
    """Key by key, over whatever is there. Playwright's `fill` presses no key, so it hides dead handlers."""
    field.click()
    field.press("ControlOrMeta+a")
    field.press_sequentially(text)
    expect(field).to_have_value(text)


def type_date(field, digits):
    """Month, day and year, from the field's first part on."""
    field.click(position={"x": 12, "y": 12})
    field.press_sequentially(digits)


def choose(menu, value):
    """With the arrow keys."""
    expect(menu).to_be_visible()
    values = menu.locator("option").evaluate_all("options => options.map((option) => option.value)")
    steps = values.index(value) - values.index(menu.input_value())
    for _ in range(abs(steps)):
        menu.press("ArrowDown" if steps > 0 else "ArrowUp")
    expect(menu).to_have_value(value)


def go(page, name):
    page.locator("nav").get_by_role("link", name=name).click()


def ask(page, mode, question="Why?"):
    """In the playground, in either language. Returns the exchange."""
    choose(page.locator("form select"), mode)
    type_into(page.locator("form textarea"), question)
    page.locator("form .primary").click()
    return page.locator(".exchange").filter(has=page.get_by_role("heading", name=question, exact=True))


def english_in_chinese(page, within="main"):
    """The words in Latin letters that stay in view when the page is switched to Chinese."""
    page.get_by_role("button", name="中文").click()
    expect(page.locator("html")).to_have_attribute("lang", "zh-CN")
    words = set(re.findall(r"[A-Za-z_]{3,}", " ".join(page.locator(within).all_inner_texts())))
    page.get_by_role("button", name="English").click()
    expect(page.locator("html")).to_have_attribute("lang", "en")
    return words


def relaying(connect, is_held=lambda: False):
    """A TCP relay. For as long as `is_held()`, it passes nothing on, and closes nothing."""

    async def pump(source, sink, scope):
        with suppress(trio.BrokenResourceError):
            async for data in source:
                while is_held():
                    await trio.sleep(0.05)
                await sink.send_all(data)
        scope.cancel()

    async def relay(client):
        if not (server := await connect()):
            return
        async with server, trio.open_nursery() as nursery:
            nursery.start_soon(pump, client, server, nursery.cancel_scope)
            nursery.start_soon(pump, server, client, nursery.cancel_scope)

    return relay


@asynccontextmanager
async def a_verifier_that_waits(upstream, is_held):
    """Yields its settings. It waits while `is_held(its requests)`, so that a test has time to see a state."""

    def is_held_now():
        return is_held([request.body for request in upstream.requests if request.purpose == "verifier"])

    async with (
        upstream.serve() as base_url,
        listening(relaying(partial(tcp, base_url.removesuffix("/v1")), is_held_now)) as url,
    ):
        yield {"base_url": f"{url}/v1", "model": "m"}
