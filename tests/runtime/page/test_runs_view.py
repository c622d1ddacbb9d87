"""Runs on the page, in real Chromium, with a gateway and runs that are processes of their own."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser import PHONE, browse, english_in_chinese, fits, go, type_into
from tests.repositories import attempts, by_attempt
from tests.runs import costing, records, running
from tests.support import served
from turnward.testing import ScriptedUpstream

pytestmark = pytest.mark.service


async def test_last_nights_attempts_are_there_and_stop_ends_a_run_that_is_going_on(repository, monkeypatch):
    def visit(page):
        going = page.locator(".row.run").first
        expect(going).to_contain_text(re.compile("^agent.*Running.*Cost1.25 USD of 5.00 USD"))
        expect(page.locator(".attempt")).to_have_text(
            [
                re.compile(r"Attempt 0Checks failed.*code.txt \| 1 \+"),
                re.compile(r"Attempt 1.*Passed the checks.*Winner, appliedScore 0.90.*code.txt \| 2 \+\+"),
                re.compile(r"Attempt 2.*Passed the checksScore 0.50"),
            ]
        )
        assert fits(page)
        assert english_in_chinese(page, ".run") == {
            "agent",
            "nightly",
            "tests",
            "check",
            "code",
            "txt",
        }
        going.get_by_role("button", name="Stop").click()
        expect(page.locator(".message")).to_contain_text("The run agent has ended.")
        expect(going).to_contain_text("Cancelled")

        going.get_by_role("link").click()
        page.get_by_role("link", name="Its turns").click()
        expect(page.locator(".row.turn")).to_have_count(1)
        go(page, "Runs")
        type_into(page.get_by_label("Search"), "NIGHTLY")
        expect(page.locator(".row.run")).to_have_count(1)
        page.get_by_role("link", name="nightly").click()
        expect(page.locator(".attempt").first).to_contain_text("Check failed with status 1sh tests/check.sh")
        assert fits(page)

    fix = "echo fixed >> code.txt"
    command = by_attempt("echo wrong >> code.txt", f"{fix}; echo too >> code.txt", fix)
    verifier = {"TURNWARD_VERIFIER_BASE_URL": "URL", "TURNWARD_VERIFIER_MODEL": "judge"}
    upstream = ScriptedUpstream(judge=lambda text: 0.9001 if "+too" in text else 0.5001)
    await attempts(
        "--name nightly --attempts 3 --judge --check 'sh tests/check.sh'", command, upstream, **verifier
    )
    monkeypatch.delenv("TMPDIR")  # It is too long for Chromium's socket.
    flags = "--name agent --max-cost 5 --set prices.input=1"
    async with (
        served() as (_, url),
        running(ScriptedUpstream(costing(1_250_000)), flags, "ask(); up(); time.sleep(100)") as child,
    ):
        await browse(url, visit, "#runs", viewport=PHONE)
        assert (await child.wait(), records()[-1]["outcome"]) == (143, "cancelled")
