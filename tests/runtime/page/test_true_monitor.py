"""The monitor shows what is so, in real Chromium."""

import re
import threading
import time
from contextlib import contextmanager
from datetime import date, datetime, timedelta
from functools import partial

import httpx
import pytest
import trio
from playwright.sync_api import expect

from tests.browser import browse, choose, english_in_chinese, go, turn, type_date, type_into, wait_for_a_poll
from tests.rig import answers, chat, in_turn, status
from tests.runs import costing
from tests.support import ASK, HANG, LOOP, MASTER, bearer, gateway, socket, web
from turnward.testing import Reply, ScriptedUpstream

pytestmark = pytest.mark.service
NUMBERS = Reply(forever="七个八个九个。")


def names(page):
    return page.locator(".row .name")


async def test_routes_skips_recoveries_and_costs_are_told_as_they_were():
    def by_model(request):
        replies = {"down": Reply(status=503), "missing": Reply(status=404), "hung": Reply(hang=True)}
        return replies.get(request.body["model"]) or next(rest, "Fine")

    def visit(page):
        turn(door, session="dear")
        turn(door, session="mended", guard={"on_hit": "retry"})
        for session in ("first", "later"):
            turn(door, session=session, model="down")
        turn(door, model="missing")
        turn(door, model="hung", timeout_ms=100)
        states = ["Answering", "Failing", "Answering", "Failing", "Failing", "Not asked yet"]
        expect(page.locator(".route .pill")).to_have_text(states)
        expect(page.locator(".figure.cost b")).to_have_text("1,234.63 USD")
        expect(page.locator(".alarm")).to_contain_text("Recovered")
        page.get_by_role("button", name="Week").press("Enter")
        expect(page.locator("h1")).to_have_text("The last week")
        page.reload()
        expect(page.locator(".figure.turns rect")).to_have_count(56)
        assert english_in_chinese(page, ".route, .figure, .alarm") == {*routes, "Esc", "mended"}

        go(page, "Hits")
        page.get_by_role("link", name="mended").click()
        expect(page.locator("main")).to_contain_text(re.compile("Completed.*Recovered.*Cut, and tried again"))
        assert "Resample" not in page.content()
        assert english_in_chinese(page, ".timeline") == set()
        for session, words in {
            "first": "Route: down · The model's server is failing. · status 503.*Falling back · Route: spare",
            "later": "Skipped the route down.*was not asked: The model's server is failing",
        }.items():
            go(page, "Turns")
            page.get_by_role("link", name=session).click()
            expect(page.locator(".timeline")).to_contain_text(re.compile(words))
            assert english_in_chinese(page, ".timeline") == {"down", "spare"}

    rest = iter([costing(prompt=1_234_630_000), NUMBERS])
    routes = {
        "down": {"fallbacks": ["spare", "unasked"]},
        "spare": {},
        "missing": {},
        "hung": {},
        "unasked": {},
    }
    async with gateway(ScriptedUpstream(by_model), routes=routes, prices={"input": 1}) as door:
        await browse(door.url, visit)


async def test_a_route_that_recovers_on_another_worker_is_answering(serve, model):
    def visit(page):
        both = [door.on_worker(number, door.http) for number in range(2)]
        for http, state in zip(both, ["Failing", "Answering"], strict=True):
            chat(http)
            states = [one.get("/api/overview").json()["routes"][0]["state"] for one in both]
            assert states == [state.lower()] * 2
            expect(page.locator(".route .pill")).to_have_text(state)

    door = serve(model(in_turn(status(500), answers)), workers=2)
    await browse(door.url, visit, extra_http_headers=bearer(MASTER))


@contextmanager
def days_ago(monkeypatch, days):
    """The clock goes on from noon of that day, so that no midnight passes. Yields the day, as it is typed."""
    now = time.time
    noon = datetime.combine(date.today() - timedelta(days), datetime.min.time()) + timedelta(hours=12)
    shift = noon.timestamp() - now()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now() + shift)
        yield f"{noon:%m%d%Y}"


async def test_a_periods_sessions_are_counted_sorted_and_linked_and_the_address_keeps_it(monkeypatch):
    def visit(page):
        counts = page.locator(".session").get_by_role("link", name="Hits")
        expect(counts).to_have_text(["Hits: 1", "Hits: 1", "Hits: 1", "Hits: 5", "Hits: 1"])
        for label in ("From", "To"):
            type_date(page.get_by_label(label, exact=True), day)
        expect(names(page)).to_have_text(["v", "s", "acmes"])
        choose(page.get_by_label("Order"), "hits")
        expect(counts).to_have_text(["Hits: 2", "Hits: 1", "Hits: 1"])
        counts.first.click()
        expect(names(page)).to_have_text(["s", "s"])
        page.reload()
        expect(page.locator(".hit .name")).to_have_text(["s", "s"])
        assert english_in_chinese(page, "main select, .hit") == set()
        page.go_back()
        expect(counts).to_have_text(["Hits: 2", "Hits: 1", "Hits: 1"])
        expect(page.get_by_label("Order")).to_have_value("hits")
        go(page, "Hits")
        expect(page.locator(".hit")).to_have_count(9)
        type_into(page.get_by_label("Tenant"), "Acme")
        expect(names(page)).to_have_text(["acmes"])
        type_date(page.get_by_label("From"), "1230")
        page.get_by_role("button", name="Reset").click()
        assert not page.get_by_label("From").evaluate("field => field.validity.badInput")
        expect(page.locator(".hit")).to_have_count(9)
        type_into(page.get_by_label("Search"), "Acme")
        expect(names(page)).to_have_text(["acmes"])

    async def loop(session, tenant=None):
        await client.start(session=session, tenant=tenant)
        await client.last()

    async with gateway(ScriptedUpstream(NUMBERS)) as door, socket(door.url) as client:
        with days_ago(monkeypatch, 2) as day:
            await loop("s", "acme")
            for session in ("s", "s", "v"):
                await loop(session)
        for session in ("s", "s", "s", "t", "u"):
            await loop(session)
        await browse(door.url, visit, "#sessions")


async def test_the_longest_of_many_is_first_and_a_held_row_stays_current():
    def visit(page):
        expect(page.locator("#count-running")).to_have_text("28")
        expect(names(page).first).to_have_text("s0")
        expect(page.locator(".pager")).to_contain_text("1 to 25 of 28")
        row = page.locator(".session").first
        pause = row.get_by_role("button", name="Pause")
        pause.hover()
        trio.from_thread.run(partial(client.send, "cancel", session="s0"))
        expect(page.locator("#count-running")).to_have_text("27")
        page.mouse.down()
        page.mouse.up()
        expect(row).to_contain_text(re.compile("^s0Paused.*Resume"))
        page.mouse.move(5, 5)
        expect(names(page).first).to_have_text("s1")

        go(page, "Sessions")
        expect(names(page).first).to_have_text("s27")
        page.locator(".session").first.get_by_role("button", name="Pause").click()
        trio.from_thread.run(partial(client.start, session="newcomer"))
        expect(page.locator(".pager")).to_contain_text("of 29 · order held")
        expect(names(page).first).to_have_text("s27")
        page.mouse.move(5, 5)
        expect(names(page).first).to_have_text("newcomer")

    async with gateway(ScriptedUpstream(HANG)) as door, socket(door.url) as client:
        for number in range(28):
            await client.start(session=f"s{number}")
            await client.until("delta")
        await browse(door.url, visit)


async def test_one_click_stops_an_agent_that_takes_short_steps():
    async def agent():
        request = {"json": {"model": "m", "messages": ASK}, "headers": {"x-turnward-session": "agent"}}
        while (await http.post("/v1/chat/completions", **request)).is_success:
            await trio.sleep(0.3)
        has_stopped.set()

    def visit(page):
        page.locator(".session").get_by_role("button", name="Stop").click()
        expect(page.locator(".message")).to_contain_text("agent is stopped")
        assert has_stopped.wait(15)
        assert turn(door, session="agent")["code"] == "session_stopped"
        page.get_by_role("button", name="Allow again").click()
        expect(page.locator(".message")).to_contain_text("may start turns again")
        assert turn(door, session="agent")["outcome"] == "completed"

    has_stopped = threading.Event()
    async with gateway(ScriptedUpstream()) as door, web(door.url) as http, trio.open_nursery() as nursery:
        nursery.start_soon(agent)
        await browse(door.url, visit)


async def test_a_retyped_value_is_saved_or_keeps_its_reason_and_extra_patience_is_more():
    def visit(page):
        def retype(text):
            type_into(repeats, text)
            page.keyboard.press("Tab")

        repeats = page.get_by_label("Repeat count")
        note = page.locator(".control").filter(has=repeats).locator(".note")
        for _ in range(2):
            retype("1")
            wait_for_a_poll(page)
            expect(note).to_contain_text("Not saved. Give a whole number from 2")
        page.route("**/api/config", lambda route: route.abort())
        retype("7")
        expect(note).to_contain_text("Not saved. The connection")
        page.unroute("**/api/config")
        retype("7")
        expect(note).to_be_empty()
        assert door.node.settings.guard.repeats == 7

        before = turn(door)["hit"]["offset"]
        type_into(page.get_by_label("Extra patience"), "200")
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text("1,800 characters")
        assert 150 < turn(door)["hit"]["offset"] - before < 250

        page.get_by_label("Monitoring").press("Space")
        go(page, "Runs")
        expect(page.locator(".banner")).to_contain_text("The loop guard is off")

    async with gateway(ScriptedUpstream(LOOP), guard={"profile": "patient", "alarm": False}) as door:
        await browse(door.url, visit, "#settings")


async def test_dismissing_and_clearing_all_spare_a_hit_that_comes_meanwhile():
    def a_hit_comes(session):
        def then_accept(dialog):
            request = {"model": "m", "messages": ASK}
            headers = {"x-turnward-session": session}
            httpx.post(f"{door.url}/v1/chat/completions", json=request, headers=headers, trust_env=False)
            dialog.accept()

        return then_accept

    def visit(page):
        card = page.locator(".alarm")
        got_it = page.get_by_role("button", name="Got it")
        expect(page.locator(".pager")).to_contain_text("51 to 55 of 55")
        for _ in range(2):
            page.keyboard.press("Tab")
        expect(got_it).to_be_focused()
        page.locator(".hit a").last.focus()
        page.keyboard.press("Escape")
        page.keyboard.press("Enter")
        expect(card).to_contain_text("Dismiss all 54")
        page.once("dialog", a_hit_comes("unseen"))
        page.get_by_role("button", name="Dismiss all").click()
        expect(card).to_contain_text(re.compile("unseen.*Dismiss all 1"))
        page.once("dialog", a_hit_comes("spared"))
        page.get_by_role("button", name="Clear all").click()
        expect(page.locator(".pager")).to_contain_text("1 to 1 of 1")
        expect(page.locator(".hit")).to_contain_text("spared")

    async with gateway(ScriptedUpstream(LOOP)) as door, socket(door.url) as client:
        for _ in range(55):
            await client.start()
            await client.last()
        await browse(door.url, visit, "#hits?page=3")


async def test_logging_out_refuses_a_copy_of_the_cookie():
    def visit(page):
        type_into(page.get_by_label("token"), MASTER)
        page.keyboard.press("Enter")
        expect(page.get_by_label("Search")).to_have_value("kept")
        copy = page.context.cookies()
        page.get_by_role("button", name="Log out").click()
        expect(page.get_by_label("token")).to_be_visible()
        page.context.add_cookies(copy)
        assert page.reload().status == 401

    async with gateway(ScriptedUpstream(), token=MASTER) as door:
        await browse(door.url, visit, "#turns?q=kept")
