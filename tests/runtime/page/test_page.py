"""The monitor, in real Chromium."""

import re
from functools import partial

import pytest
import trio
from playwright.sync_api import expect

from tests.browser import PHONE, browse, choose, fits, go, saving, turn, type_date, type_into, wait_for_a_poll
from tests.support import HANG, LOOP, gateway, socket
from turnward.actors.guard.watch import RULES
from turnward.testing import Reply, ScriptedUpstream

pytestmark = pytest.mark.service
MARKUP = "<img src=x onerror=alert(1)><b>bold</b> "


async def test_a_card_goes_only_when_it_was_meant_and_the_sound_is_its_own_switch():
    def visit(page):
        card = page.locator(".alarm")
        expect(page.get_by_label("Show a card")).to_be_checked()
        for session in ("<i>first</i>", "second", "third"):
            turn(door, session=session)
        expect(card).to_contain_text(re.compile(r"Turn cut.*<i>first</i>.*cycle.*onerror=.*Dismiss all 3"))
        assert page.evaluate("tones") > 0
        assert page.locator(".alarm :is(img, i, b)").count() == 0
        page.get_by_role("button", name="Got it").dblclick(delay=90)
        expect(card).to_contain_text(re.compile("second.*Dismiss all 2"))
        page.get_by_label("Show a card").click()
        expect(card).to_have_count(0)
        page.evaluate("tones = 0")
        turn(door)
        page.wait_for_function("() => tones")
        page.get_by_label("Play a sound").click()
        page.get_by_label("Show a card").click()
        expect(card).to_contain_text("Dismiss all 2")
        page.evaluate("tones = 0")
        turn(door)
        expect(card).to_contain_text("Dismiss all 3")
        assert page.evaluate("tones") == 0

    async with gateway(ScriptedUpstream(Reply(forever=MARKUP))) as door:
        await browse(door.url, visit, "#settings")


async def test_hundreds_of_hits_can_be_found_and_are_cleared_only_after_asking():
    def visit(page):
        expect(page.locator(".pager")).to_contain_text("1 to 25 of 120")
        expect(page.locator(".hit").first).to_contain_text(
            re.compile(r"s119.*20\d\d.*several times in a row")
        )
        options = page.get_by_label("Rule").locator("option").all_inner_texts()
        assert "cycle (120)" in options
        assert {rule.name for rule in RULES} <= {option.split()[0] for option in options}
        page.get_by_role("button", name="Older").click()
        expect(page.locator(".pager")).to_contain_text("26 to 50 of 120")
        type_into(page.get_by_label("Session"), "s0")
        expect(page.locator(".hit")).to_have_count(1)
        assert fits(page)
        type_date(page.get_by_label("To", exact=True), "01012001")
        expect(page.locator(".hit")).to_have_count(0)
        page.get_by_role("button", name="Reset").click()
        page.once("dialog", lambda dialog: dialog.dismiss())
        with page.expect_event("dialog"):
            page.get_by_role("button", name="Clear all").click()
        wait_for_a_poll(page)
        expect(page.locator(".pager")).to_contain_text("of 120")
        older = page.get_by_role("button", name="Older")
        older.focus()
        assert older.bounding_box()["y"] + 34 <= page.locator(".alarm").bounding_box()["y"]
        page.on("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Clear all").click()
        expect(page.get_by_text("No loops to show.")).to_be_visible()

    async with gateway(ScriptedUpstream(LOOP)) as door, socket(door.url) as client:
        for number in range(120):
            await client.start(session=f"s{number}")
            await client.last()
        await browse(door.url, visit, "#hits", viewport=PHONE)


async def test_rows_stay_under_the_pointer_and_show_what_is_in_force():
    def start(session, **fields):
        trio.from_thread.run(partial(client.start, session=session, **fields))

    def visit(page):
        row = page.locator(".session").filter
        start("calm", guard=False)
        expect(row(has_text="calm")).to_contain_text("Not watched")
        start("calling")
        expect(row(has_text="calling")).to_contain_text(re.compile(r"Watched.*Tool call *[1-9]"))
        stop = row(has_text="calm").get_by_role("button", name="Stop")
        stop.hover()
        start("newcomer")
        expect(page.locator("#count-running")).to_have_text("3")
        page.mouse.down()
        page.mouse.up()
        expect(stop).to_be_disabled()
        assert {key.session.name for key in door.turns.live} == {"calling", "newcomer"}
        row(has_text="calling").get_by_role("button", name="Pause").click()
        expect(row(has_text="calling")).to_contain_text("Paused")
        row(has_text="calling").get_by_role("button", name="Stop").click()
        expect(row(has_text="calling")).to_contain_text("Tool call–")
        tabs = [page.context.new_page() for _ in range(7)]
        for tab in tabs:
            tab.goto(door.url)
            expect(tab.locator("#count-running")).to_have_text("1")

    writing = Reply(tool_calls=[("write", {"text": "some words of a file"})], hang=True)
    async with gateway(ScriptedUpstream(HANG, writing, HANG)) as door, socket(door.url) as client:
        await browse(door.url, visit)


async def test_the_controls_show_what_is_in_force_and_keep_a_refused_edit():
    def visit(page):
        expect(page.get_by_label("处理方式")).to_have_value("report")
        expect(page.get_by_label("取代预设")).to_have_value("700")
        expect(page.get_by_label("额外容忍")).to_have_value("50")
        expect(page.get_by_label("短语出现次数")).to_have_value("5")
        phrases = page.get_by_label("每行一条")
        type_into(phrases, "fine\nx")
        page.keyboard.press("Tab")
        expect(page.locator(".control.lines")).to_contain_text("未保存。每条短语")
        dark = page.locator("body").evaluate("node => getComputedStyle(node).backgroundColor")
        page.get_by_role("button", name="English").click()
        page.get_by_role("button", name="Light").click()
        expect(page.locator("body")).not_to_have_css("background-color", dark)
        go(page, "Hits")
        expect(page.get_by_text("No loops to show.")).to_be_visible()
        go(page, "Settings")
        expect(page.get_by_label("one a line")).to_have_value("fine\nx")
        for label, text in [("one a line", "wait no\n\n等等"), ("Repeat count", "9")]:
            type_into(page.get_by_label(label), text)
            with saving(page):
                page.keyboard.press("Tab")
        with saving(page):
            choose(page.get_by_label("Action"), "retry")
        assert fits(page)

    async with gateway(
        ScriptedUpstream(), guard={"cancel": False, "budget": 700, "extra_budget": 50}
    ) as door:
        await browse(door.url, visit, "#settings", locale="zh-CN", color_scheme="dark", viewport=PHONE)
    guard = door.node.settings.guard
    assert (guard.repeats, guard.phrases, guard.action) == (9, ("wait no", "等等"), "retry")


async def test_the_overview_and_a_turns_timeline():
    def visit(page):
        turn(door, session="s", verify={"n": 2})
        turn(door, model="down")
        expect(page.locator(".figure.cut b")).to_have_text("1")
        expect(page.locator(".route").filter(has_text="down")).to_contain_text("Failing")
        go(page, "Turns")
        page.get_by_role("link", name="s / t").click()
        for words in ("Candidate 2", "Trying again", "Hit cycle", "Judgement of", "cost "):
            expect(page.locator(".timeline")).to_contain_text(words)
        assert "Private" not in page.content()

    replies = iter([Reply(status=500), LOOP])
    upstream = ScriptedUpstream(
        lambda request: Reply(status=401) if request.body["model"] == "down" else next(replies, "Private"),
        judge=lambda text: 0.9,
    )
    async with gateway(upstream, routes={"down": {}}, prices={"input": 1}) as door:
        await browse(door.url, visit)


@pytest.mark.parametrize("nothing", ["null", "undefined"])
async def test_the_browser_client_takes_an_empty_option_as_left_out(nothing):
    program = f"""async () => {{
      const {{ Turnward }} = await import("/turnward.js");
      const options = {{ message: "Why?", session: {nothing}, turn: {nothing}, detach: {nothing} }};
      const hang = new Promise((resolve) => setTimeout(resolve, 10_000, {{ text: "It hangs." }}));
      return (await Promise.race([new Turnward().start(options).result(), hang])).text;
    }}"""

    def visit(page):
        assert page.evaluate(program) == "Fine."

    async with gateway(ScriptedUpstream("Fine.")) as door:
        await browse(door.url, visit, "#settings")


async def test_one_arrow_key_goes_from_cutting_to_retrying():
    def visit(page):
        action = page.get_by_label("Action")
        expect(action).to_have_value("cancel")
        with saving(page):
            action.press("ArrowDown")
        expect(action).to_have_value("retry")
        assert door.node.settings.guard.action == "retry"

    async with gateway(ScriptedUpstream()) as door:
        await browse(door.url, visit, "#settings")
