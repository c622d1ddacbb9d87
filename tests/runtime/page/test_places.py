"""A text in the playground stays where it is being read, in real Chromium."""

import threading

import pytest
from playwright.sync_api import expect

from tests.browser import LONG, PHONE, ask, browse, go, type_into, wait_for_a_poll, wait_until_at_its_end
from tests.support import gateway
from turnward.testing import Reply, ScriptedUpstream

pytestmark = pytest.mark.service
STEP = """### {0}. Part

{0}. **Step{0}** of [the guide](http://docs.invalid/far_(down) "Guide") {1}

~~~python
go()
~~~
"""
STEPS = "\n".join(STEP.format(number, "goes on " * number) for number in range(1, 60))
AS_AN_OLDER_PAGE_KEPT_IT = """{
  const kept = JSON.parse(sessionStorage.conversation);
  delete kept.conversation.exchanges[0].places;
  sessionStorage.conversation = JSON.stringify(kept);
}"""
DEPTH_OF_A_WORD = """(box, word) => {
  const nodes = document.createTreeWalker(box, NodeFilter.SHOW_TEXT);
  while (!nodes.nextNode().data.includes(word));
  const range = new Range();
  range.setStart(nodes.currentNode, nodes.currentNode.data.indexOf(word));
  range.setEnd(nodes.currentNode, range.startOffset + 1);
  return range.getBoundingClientRect().top - box.getBoundingClientRect().top;
}"""


async def test_a_word_keeps_its_place_through_formatting_another_width_another_view_and_a_reload():
    def expect_it_at_the_top(text):
        at_the_top = f"box => Math.abs(({DEPTH_OF_A_WORD})(box, 'Step30') - 5) < 2"
        text.page.wait_for_function(at_the_top, arg=text.element_handle())

    def visit(page):
        text = ask(page, "plain").locator(".text")
        expect(text).to_contain_text("Step59")
        text.evaluate(f"box => box.scrollTop += ({DEPTH_OF_A_WORD})(box, 'Step30') - 5")
        page.locator("#stop").click()
        expect(text.locator("ol").first).to_be_attached()
        expect_it_at_the_top(text)
        page.set_viewport_size(PHONE)
        expect_it_at_the_top(text)
        go(page, "Monitor")
        expect(text).to_have_count(0)
        page.go_back()
        expect_it_at_the_top(text)
        page.reload()
        expect(text.locator("ol").first).to_be_attached()
        expect_it_at_the_top(text)
        page.get_by_role("button", name="Raw").click()
        expect(text).to_contain_text("**Step1**")
        expect_it_at_the_top(text)
        page.add_init_script(AS_AN_OLDER_PAGE_KEPT_IT)
        page.reload()
        expect(text).to_contain_text("**Step1**")

    upstream = ScriptedUpstream(Reply(STEPS, chunk=2_000, hang=True))
    async with gateway(upstream, guard={"enabled": False}) as door:
        await browse(door.url, visit, "#playground")


async def test_a_growing_text_keeps_a_selection_and_the_end_key_follows_it_again():
    def visit(page):
        text = ask(page, "plain").locator(".text")
        wait_until_at_its_end(text)
        text.press("Home")
        expect(text).to_have_js_property("scrollTop", 0)
        text.dblclick(position={"x": 10, "y": 10})
        wait_for_a_poll(page)
        assert text.evaluate("box => [box.scrollTop, getSelection().toString()]") == [0, "Onwards"]
        text.press("End")
        wait_until_at_its_end(text)
        wait_for_a_poll(page)
        assert text.evaluate("box => box.scrollHeight - box.scrollTop - box.clientHeight") == 0

    upstream = ScriptedUpstream(Reply(forever="Onwards\n", chunk=16, delay=0.03))
    async with gateway(upstream, guard={"enabled": False}) as door:
        await browse(door.url, visit, "#playground")


async def test_a_card_follows_again_when_what_was_being_read_is_taken_back():
    class LoopsOnceItIsRead(Reply):
        def chunks(self, request):
            for chunk in super().chunks(request):
                while b"Again" in chunk and not is_read.is_set():
                    yield b": waiting\n\n"
                yield chunk

    def visit(page):
        type_into(page.get_by_label("Candidates"), "2")
        text = ask(page, "best").locator(".candidate .text").first
        expect(text).to_contain_text(LONG)
        text.evaluate("box => box.scrollTop -= 500")
        wait_for_a_poll(page)
        is_read.set()
        expect(text).to_contain_text("Afresh")
        wait_until_at_its_end(text)

    is_read = threading.Event()
    loop = LoopsOnceItIsRead(LONG, forever="Again. " * 100, chunk=5_000, delay=0.02)
    afresh = Reply(f"{LONG[:500]}\nAfresh", chunk=100, delay=0.05, hang=True)
    async with gateway(ScriptedUpstream(loop, loop, afresh), guard={"on_hit": "retry"}) as door:
        await browse(door.url, visit, "#playground")
