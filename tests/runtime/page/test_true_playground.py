"""The playground shows what is so, in real Chromium."""

import json
import re
import threading
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
import trio
from playwright.sync_api import expect

from tests.browser import (
    LONG,
    a_verifier_that_waits,
    ask,
    browse,
    choose,
    english_in_chinese,
    relaying,
    type_into,
)
from tests.support import HANG, gateway, last_conversation, listening, model_env, served, tcp
from turnward.testing import Reply, ScriptedUpstream

pytestmark = pytest.mark.service


def by_question(scripts):
    """Each question's replies, in order."""
    asked = defaultdict(int)

    def reply(request):
        script = scripts[request.prompt]
        asked[request.prompt] += 1
        return script[min(asked[request.prompt], len(script)) - 1]

    return reply


def candidates(page, count):
    type_into(page.get_by_label("Candidates"), str(count))


async def test_a_verdict_says_why_it_stopped_and_has_a_winner_only_if_one_won():
    def expect_result(exchange, words, winners):
        expect(exchange.locator(".result")).to_contain_text(re.compile(words, re.DOTALL))
        assert exchange.get_by_text("Winner", exact=True).count() == winners

    def visit(page):
        candidates(page, 9)
        expect_result(ask(page, "vote", "早"), "stopped after 3, because one answer was far enough ahead", 1)
        expect_result(ask(page, "vote", "弃"), "No winner.*kept failing. The vote was not settled", 0)
        candidates(page, 2)
        expect_result(ask(page, "vote", "平"), "No winner.*The vote is a tie", 0)
        expect_result(ask(page, "accept", "差"), "No winner.*None was good enough", 0)
        empty = ask(page, "plain", "空")
        expect(empty.locator(".pill")).to_have_text(["The reply is empty"])
        expect(ask(page, "plain", "数").locator(".markdown ol")).to_have_css("list-style-position", "inside")
        choose(page.get_by_label("Mode"), "best")
        page.get_by_label("Check: 四").press("Space")
        expect_result(ask(page, "best", "错"), "No candidate passed.*it failed too", 0)
        low = ask(page, "best", "低")
        expect(low.locator(".result .pill")).to_have_text(["Passed the checks", "Score 0.02"])
        expect(low.locator(".result .pill.good")).to_have_text(["Passed the checks"])
        assert english_in_chinese(page, ".exchange") == {"earns"}  # The verifier's own reason.

    scripts = {
        "早": ["1"],
        "弃": ["1", Reply(status=401)],
        "平": ["1", "2"],
        "差": ["1", "2"],
        "空": [""],
        "数": ["144."],
        "错": ["1", "2"],
        "低": ["4", "44"],
    }
    upstream = ScriptedUpstream(by_question(scripts), judge=lambda text: 0.0201, strict=False)
    async with gateway(upstream, checks={"四": "grep -q 4"}) as door:
        await browse(door.url, visit, "#playground")


async def test_it_says_who_is_being_waited_for_and_the_card_that_is_read_stays():
    def visit(page):
        page.get_by_label("Check: gate").press("Space")
        exchange = ask(page, "best")
        status = exchange.locator(".result [role=status]")
        expect(status).to_have_text("Running the check gate")
        expect(exchange.locator(".candidates")).to_contain_text("Being checked")
        text = exchange.locator(".candidate .text").nth(1)
        expect(exchange.locator(".candidate .text")).to_contain_text([LONG] * 3)
        left = "node => node.scrollHeight - node.scrollTop - node.clientHeight"
        assert [box.evaluate(left) for box in exchange.locator(".candidate .text").all()] == [0, 0, 0]
        text.hover()
        end = text.evaluate("node => node.scrollTop")
        page.mouse.wheel(0, -600)
        expect(text).to_have_js_property("scrollTop", end - 600)
        for language in ("中文", "English"):
            page.get_by_role("button", name=language).click()
        expect(status).to_have_text("Running the check gate")
        place = "node => [node.scrollTop, Math.round(node.getBoundingClientRect().top)]"
        before = text.evaluate(place)
        Path("open").touch()
        expect(status).to_contain_text(
            re.compile("The verifier is grading.*The verifier's server is failing")
        )
        seen.set()
        expect(status).to_contain_text("Not graded")
        expect(exchange.locator(".result .problem")).to_contain_text("The verifier's server is failing.")
        expect(exchange.locator(".result .markdown")).to_be_attached()
        assert before[0] > 0
        assert text.evaluate(place) == pytest.approx(before, abs=1)

    def is_an_unseen_retry(asked):
        return not seen.is_set() and any(asked.count(body) > 1 for body in asked)

    seen = threading.Event()
    # In one chunk, so that a card is long when it is new.
    at_once = [Reply(f"{first}\n{LONG}", chunk=10_000) for first in "abc"]
    upstream = ScriptedUpstream(*at_once, verifier=Reply(status=503))
    settings = {
        "checks": {"gate": "until [ -e open ]; do sleep 0.05; done"},
        "guard": {"enabled": False},
        "limits": {"retries": 1},
        "verify": {"criteria": ["It is right."]},
    }
    async with (
        a_verifier_that_waits(upstream, is_an_unseen_retry) as verifier,
        gateway(upstream, verifier=verifier, **settings) as door,
    ):
        await browse(door.url, visit, "#playground")


async def test_an_answer_is_as_written_and_its_steps_stay_through_a_link_and_a_reload():
    def expect_it_all(exchange):
        expect(exchange.locator(".passage")).to_contain_text(
            [re.compile("^Reasoning.*Hmm"), re.compile("^Before the tool call.*Let me see"), "Answer"]
        )
        expect(exchange.locator(".call .pill")).to_have_text("Not graded")
        expect(exchange.locator(".call .problem")).to_contain_text("The verifier's server refuses the key.")
        expect(exchange.locator("[role=status] .pill")).to_have_text(["Not graded"])
        expect(exchange.locator(".markdown")).to_have_text(f"{awkward} 注意：这里 more")

    def visit(page):
        exchange = ask(page, "agent")
        expect_it_all(exchange)
        with page.expect_popup():
            exchange.get_by_role("link", name="more").click()
        page.reload()
        expect_it_all(exchange)
        last = exchange.locator(".passage").last
        last.get_by_role("button", name="Raw").press("Enter")
        expect(last.locator(".text")).to_have_text(answer)
        last.get_by_role("button", name="Copy").press("Enter")
        expect(page.locator(".message")).to_contain_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == answer
        page.route("**/api/markdown", lambda route: route.abort())
        exchange.get_by_role("button", name="Formatted").first.press("Enter")
        expect(page.locator(".message")).to_contain_text("could not format")

    awkward = r"17*3*2, __init__, C:\temp\_new, \(a_1 \\ \{b_2\}\)"
    answer = f"{awkward} **注意：**这里 [more](/api/health)"
    call = Reply("Let me see.", reasoning="Hmm.", tool_calls=[("verify_answer", {"question": "Inner?"})])
    script = by_question({"Why?": [call, answer], "Inner?": ["a", "b", "c"]})
    async with gateway(ScriptedUpstream(script, verifier=Reply(status=401))) as door:
        await browse(door.url, visit, "#playground", permissions=["clipboard-read", "clipboard-write"])


async def test_a_killed_gateway_leaves_the_text_and_the_next_gets_the_history_but_no_lost_check():
    async def start(**env):
        gateways.append(await stack.enter_async_context(served(**model_env(base_url), **env)))

    async def kill():
        child, _ = gateways.pop()
        child.kill()
        await child.wait()

    async def connect():
        return await tcp(gateways[0][1]) if gateways else None

    def visit(page):
        page.get_by_label("Check: old").press("Space")
        expect(ask(page, "plain", "First?")).to_contain_text("Completed")
        cut = ask(page, "best", "Second?")
        expect(cut.locator(".candidate .text")).to_have_text(["Thinking"] * 3)
        trio.from_thread.run(kill)
        expect(cut.locator(".candidate .pill")).to_have_text(["No news"] * 3)
        trio.from_thread.run(start)
        expect(cut.locator(".result")).to_contain_text("The connection to the gateway was lost")
        expect(cut.locator(".candidate .pill")).to_have_text(["Interrupted"] * 3)
        expect(cut.locator(".candidate .text")).to_have_text(["Thinking"] * 3)
        expect(page.get_by_label("Check: old")).to_have_count(0)
        stopped = ask(page, "best", "Second?").first
        expect(page.locator(".exchange")).to_have_count(3)
        expect(stopped.locator(".candidate .text")).to_have_text(["Thinking"] * 3)
        page.locator("#stop").click()
        expect(stopped).to_contain_text(re.compile("Cancelled.*not shown it again"))
        expect(ask(page, "vote", "Third?").locator(".result")).to_contain_text("2 of 2 answered")
        assert last_conversation(upstream) == ["First?", "One.", "Third?"]

        left = ask(page, "plain", "Fourth?")
        expect(left).to_contain_text("Thinking")
        page.reload()
        expect(left).to_contain_text(re.compile("reloaded or left.*Thinking"))

    gateways = []
    scripts = {"First?": ["One."], "Second?": [HANG], "Third?": ["3"], "Fourth?": [HANG]}
    upstream = ScriptedUpstream(by_question(scripts))
    async with upstream.serve() as base_url, AsyncExitStack() as stack, listening(relaying(connect)) as url:
        await start(TURNWARD_CHECKS=json.dumps({"old": "false"}))
        await browse(url, visit, "#playground")
        await upstream.until(lambda: not upstream.open)
