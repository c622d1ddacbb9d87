"""Whatever a Python tool does, only its own call suffers."""

import asyncio
import functools
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import pytest
import trio
from pydantic import Field

import turnward
from tests.support import LOOK, calls_look, ending, gateway, last_conversation, of, run, scripted
from turnward import ToolReturned
from turnward.testing import Reply, ScriptedUpstream


def calling(name, times=1):
    return Reply(tool_calls=[(name, {})] * times)


def exits() -> str:
    sys.exit(2)


async def exits_async() -> str:
    sys.exit(2)


def file_name() -> str:
    return os.fsdecode(b"caf\xe9.txt")


def path() -> dict:
    return {"at": Path("a"), "names": [file_name()]}


def own_loop() -> str:
    raise asyncio.CancelledError


ODD = pytest.mark.parametrize(
    ("tool", "told"),
    [
        (exits, "SystemExit(2)"),
        (exits_async, "SystemExit(2)"),
        (file_name, "caf?.txt"),
        (path, '{"at":"a","names":["caf?.txt"]}'),
        (own_loop, "cancelled"),
    ],
)


@ODD
async def test_the_model_is_told_and_the_turn_goes_on_embedded_and_in_the_client(tool, told):
    upstream = ScriptedUpstream(*[calling(tool.__name__), "Done"] * 2)
    async with gateway(upstream) as door, turnward.connect(door.url) as client:
        for rt in (turnward.Runtime(door.node), client):
            events = await run(rt, tools=[tool])
            assert told in of(ToolReturned, events)[0].content
            assert events[-1].text == "Done"


@ODD
def test_and_under_asyncio(tool, told):
    async def main():
        upstream = ScriptedUpstream(calling(tool.__name__), "Done")
        async with turnward.open_asyncio_runtime(transport=upstream) as rt:
            return await run(rt, tools=[tool])

    assert told in of(ToolReturned, asyncio.run(main()))[0].content


async def test_abandoned_threads_leave_trios_own_free():
    release = threading.Event()
    began = []

    def block() -> str:
        began.append(1)
        release.wait()

    try:
        async with scripted(calling("block", 50)) as (rt, _), rt.turn("Why?", tools=[block], guard=False):
            while len(began) < 40:
                await trio.sleep(0.01)
        assert trio.to_thread.current_default_thread_limiter().borrowed_tokens == 0
    finally:
        release.set()


def orders(shop, item: str, customer: str) -> str:
    """Look up an order."""
    return f"{shop}/{customer}/{item}"


async def orders_async(shop, item: str, customer: str) -> str:
    """Look up an order."""
    return orders(shop, item, customer)


@pytest.mark.parametrize("tool", [orders, orders_async])
async def test_what_a_partial_binds_is_out_of_the_models_reach(tool):
    calls = [Reply(tool_calls=[(tool.__name__, {"item": "tea", **more})]) for more in ({}, {"customer": "b"})]
    async with scripted(*calls, "Done") as (rt, upstream):
        events = await run(rt, tools=[functools.partial(tool, "shop", customer="a")])
    [declared] = [spec["function"] for spec in upstream.requests[0].body["tools"]]
    assert (declared["description"], [*declared["parameters"]["properties"]]) == (
        "Look up an order.",
        ["item"],
    )
    own, foreign = of(ToolReturned, events)
    assert own.content == "shop/a/tea"
    assert foreign.content.startswith("Error")


def test_a_partial_keeps_what_it_binds_under_asyncio():
    calls = [
        Reply(tool_calls=[("orders_async", {"item": "tea", **more})]) for more in ({}, {"customer": "b"})
    ]

    async def main():
        async with turnward.open_asyncio_runtime(transport=ScriptedUpstream(*calls, "Done")) as rt:
            return await run(rt, tools=[functools.partial(orders_async, "shop", customer="a")])

    own, foreign = of(ToolReturned, asyncio.run(main()))
    assert (own.content, foreign.error) == ("shop/a/tea", True)


async def test_a_provider_is_given_a_partial():
    async def mine(task):
        return task.tools[0](item="tea")

    verify = {"generation": "subagent", "subagent_provider": "mine"}
    async with scripted(providers={"mine": mine}) as (rt, _):
        events = await run(rt, tools=[functools.partial(orders, "shop", customer="a")], verify=verify)
        with pytest.raises(turnward.TurnwardError, match="cannot be a tool"):
            await run(rt, tools=[functools.partial(orders, unknown=1)])
    assert events[-1].text == "shop/a/tea"


async def test_an_async_tool_behind_a_plain_decorator_is_refused_before_the_turn():
    async with scripted() as (rt, _):
        with pytest.raises(turnward.TurnwardError, match="decorator"):
            await run(rt, tools=[functools.wraps(exits_async)(lambda: exits_async())])


async def test_strict_is_passed_on_only_if_given():
    tools = [{"type": "function", "function": {"name": "a", "strict": True}}, {"name": "b"}]
    async with scripted() as (rt, upstream):
        await run(rt, tools=tools)
    assert [tool["function"].get("strict", "-") for tool in upstream.requests[0].body["tools"]] == [True, "-"]


async def test_unread_results_count_against_the_owners_buffer():
    async def large() -> str:
        return "x" * 300_000

    async with scripted(calling("large"), "Done", limits={"stall_ms": 1}) as (rt, upstream):
        async with rt.turn("Why?", tools=[large]) as turn:
            await upstream.until(lambda: len(upstream.requests) == 2 and not upstream.open)
        assert turn.ended.error.code == "stalled"


async def test_a_dry_run_calls_no_provider():
    asked = []

    async def mine(task):
        asked.append(task)

    async with scripted(providers={"mine": mine}) as (rt, _):
        verdict = await rt.verify("Why?", generation="subagent", subagent_provider="mine", dry_run=True)
    assert (verdict.dry_run, asked) == (True, [])


async def test_depth_holds_through_verify_answer():
    def reply(request):
        told = request.body["messages"][-1]
        return (
            told["content"]
            if told["role"] == "tool"
            else Reply(tool_calls=[("verify_answer", {"question": "?"})])
        )

    settings = {"verify": {"generation": "subagent"}, "limits": {"depth": 1}}
    async with scripted(reply, builtin_tools=["verify_answer"], **settings) as (rt, _):
        assert "limits.depth" in (await rt.verify("Why?", n=1)).best


async def test_a_late_tool_result_does_not_answer_the_next_call(autojump_clock):
    upstream = ScriptedUpstream(calls_look(), calls_look(), "Done")
    calls = []
    async with (
        turnward.open_runtime(transport=upstream) as rt,
        rt.turn("Why?", tools=[LOOK], tool_timeout_ms=5_000) as turn,
    ):
        while len(calls) < 2:
            if isinstance(event := await anext(turn), turnward.ToolCalled):
                calls.append(event)
        turn.tool_result(calls[0], "late")
        await trio.sleep(1)
        turn.tool_result(calls[1], "fresh")
        await turn.result()
    assert last_conversation(upstream)[-1] == "fresh"


async def test_a_tool_never_runs_with_arguments_that_break_its_pydantic_constraints():
    refunded = []

    async def refund(amount: Annotated[int, Field(le=100)]) -> None:
        refunded.append(amount)

    upstream = ScriptedUpstream(Reply(tool_calls=[("refund", {"amount": 5_000})]), "Done")
    async with turnward.open_runtime(transport=upstream) as rt:
        with suppress(turnward.TurnwardError):  # To refuse the tool is fair too.
            await ending(rt, "Refund me.", tools=[refund])
    assert refunded == []
