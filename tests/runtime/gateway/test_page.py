"""The monitor page, in real Chromium."""

import re
import shutil

import pytest
import trio
from playwright.sync_api import expect, sync_playwright

from tests.support import ASK, HANG, LOOP, examples, gateway, socket, unavailable
from turnward.testing import Reply, ScriptedUpstream

pytestmark = pytest.mark.service
MARKUP = "<img src=x onerror=alert(1)><b>bold</b> "
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
COUNT_TONES = """{
  const start = OscillatorNode.prototype.start;
  window.tones = 0;
  OscillatorNode.prototype.start = function (...args) { window.tones++; start.apply(this, args); };
}"""


async def browse(door, visit, **context):
    """Playwright is synchronous here, so it runs in a thread beside the gateway."""
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not chromium:
        unavailable("Chromium is not installed")

    def run():
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
            page, faults = browser.new_page(**{"locale": "en-US", **context}), []
            expect.set_options(timeout=15_000)
            page.on("pageerror", lambda error: faults.append(error))
            page.on("request", lambda request: request.url.startswith(door.url) or faults.append(request.url))
            page.add_init_script(COUNT_TONES)
            page.goto(door.url)
            visit(page)
            browser.close()
        assert not faults

    await trio.to_thread.run_sync(run)


def turn(door, **fields):
    async def run():
        async with socket(door.url) as ws:
            await ws.start(**fields)
            return await ws.last()

    return trio.from_thread.run(run)


def change(page, act):
    with page.expect_response("**/api/config") as response:
        act()
    assert response.value.ok


async def test_a_hit_raises_a_card_that_stays_until_got_it_and_markup_stays_text():
    def visit(page):
        card = page.locator(".alarm")
        expect(page.get_by_text("No loops so far.")).to_be_visible()
        expect(page.get_by_label("Repeat count")).to_have_value("5")
        page.get_by_role("link", name="Playground").click()
        turn(door, session="<i>s</i>")
        expect(card).to_contain_text(re.compile(r"Turn cut.*<i>s</i> · Answer · cycle.*onerror=.*5 times"))
        assert page.evaluate("tones") > 0
        page.reload()
        expect(card).to_be_visible()
        assert page.locator("#alarms img, #alarms b, #hits img, .name i").count() == 0
        page.get_by_role("button", name="Got it").press("Enter")
        expect(card).to_have_count(0)
        expect(page.get_by_role("link", name="Playground")).to_be_focused()
        page.get_by_role("link", name="Monitor").click()
        change(page, page.get_by_label("Play a sound").click)
        turn(door)
        expect(card).to_have_count(1)
        assert page.evaluate("tones") == 0
        change(page, lambda: page.get_by_label("Show a card").press("Space"))
        expect(card).to_have_count(0)
        expect(page.locator(".hit")).to_have_count(2)

    async with gateway(ScriptedUpstream(Reply(forever=MARKUP))) as door:
        await browse(door, visit)


async def test_logging_in_and_working_the_controls():
    def visit(page):
        page.get_by_label("token").fill("t0ken")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Repeat count")).to_have_value("5")
        assert "t0ken" not in page.url
        page.get_by_label("one a line").fill("fine\nx")
        page.keyboard.press("Tab")
        expect(page.locator("textarea[name='guard.phrases']:invalid")).to_have_value("fine\nx")
        for label, text in [
            ("Repeat count", "9"),
            ("Repeated-line", "0.5"),
            ("one a line", "wait no\n\n等等"),
        ]:
            page.get_by_label(label).fill(text)
            change(page, lambda: page.keyboard.press("Tab"))
        change(page, lambda: page.get_by_label("Profile").select_option("patient"))
        change(page, page.get_by_label("Verify every answer").click)
        with page.expect_response("**/api/monitor"):
            page.get_by_role("button", name="Pause").click()
        expect(page.get_by_role("button", name="Resume")).to_be_focused()
        page.get_by_role("button", name="Stop t").click()
        expect(page.locator("#count-running")).to_have_text("0")

    async with (
        gateway(ScriptedUpstream(HANG), token="t0ken") as door,
        socket(door.url, extra_headers=[(b"authorization", b"Bearer t0ken")]) as ws,
    ):
        await ws.start(messages=ASK)
        await browse(door, visit)
        assert (await ws.last())["outcome"] == "cancelled"
    guard = door.node.settings.guard
    assert (guard.repeats, guard.density_share, guard.phrases) == (9, 0.5, ("wait no", "等等"))
    assert (guard.profile, door.node.settings.auto_verify) == ("patient", True)


async def test_the_playground_shows_the_cut_the_scores_the_winner_and_the_curve():
    def visit(page):
        page.get_by_role("link", name="Playground").click()
        page.get_by_label("Question").fill("Why?")
        page.keyboard.press("Control+Enter")
        expect(page.locator("#result")).to_contain_text(
            re.compile(r"Verified 0.90.*<b>bold.*It earns.*calls")
        )
        expect(page.locator(".candidate.bad")).to_contain_text("Loop cut · cycle")
        expect(page.locator(".candidate.good .gauge")).to_have_count(3)
        assert page.locator("main img, main .text b").count() == 0
        expect(page.locator(".alarm")).to_contain_text(re.compile(r"Candidate \d cut"))
        page.get_by_label("Candidates").fill("9")
        page.get_by_label("Mode").select_option("agent")
        page.get_by_role("button", name="Ask").press("Enter")
        expect(page.locator("#curve circle")).to_have_count(1)
        page.locator("#stop").press("Enter")
        expect(page.locator("#result")).to_contain_text("Cancelled")

    replies = LOOP, "poor", MARKUP, Reply(tool_calls=[("verifier_criteria", {})]), HANG
    async with gateway(ScriptedUpstream(*replies, judge=lambda text: 0.9 if "bold" in text else 0.2)) as door:
        await browse(door, visit)


async def test_language_and_theme_follow_the_browser_and_can_be_changed():
    def visit(page):
        body = page.locator("body")
        expect(page.get_by_role("link", name="监控")).to_be_visible()
        dark = body.evaluate("node => getComputedStyle(node).backgroundColor")
        page.get_by_role("button", name="English").click()
        page.get_by_role("button", name="Light").click()
        page.reload()
        expect(page.get_by_role("link", name="Monitor")).to_be_visible()
        expect(body).not_to_have_css("background-color", dark)

    async with gateway(ScriptedUpstream()) as door:
        await browse(door, visit, locale="zh-CN", color_scheme="dark")


@pytest.mark.parametrize("token", [None, "t0ken"])
async def test_the_browser_example_of_the_docs(token):
    def visit(page):
        [example] = examples("docs/protocol.md", "html")
        example = example.replace("127.0.0.1:8765", door.url.split("/")[2]).replace("YOUR_TOKEN", "t0ken")
        page.goto(f"{door.url}/api/health")
        page.set_content(example)
        expect(page.locator("#answer")).to_have_text("Mercury [completed]")

    async with gateway(ScriptedUpstream("Mercury"), token=token) as door:
        await browse(door, visit)
