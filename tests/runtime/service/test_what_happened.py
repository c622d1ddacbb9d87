"""What a turn did and said is in its history, however it ends, and nothing is done twice."""

import asyncio
import base64
import random

import pytest
import trio

import turnward
from tests.service import REFUND, calls_then_echoes, texts, until
from tests.support import (
    HANG,
    LOOP,
    ending,
    last_conversation,
    run,
    scripted,
    seeds,
    served_before,
    server_error,
    text_of,
)
from turnward.testing import Reply, ScriptedUpstream

CALL = Reply(tool_calls=[("refund", {"order": "A1"})])
TOO_LONG = server_error("This model's maximum context length is 100 tokens.")


async def refund(order: str) -> str:
    return "Refunded."


async def hangs(order: str) -> str:
    await trio.sleep_forever()


@pytest.mark.parametrize(
    ("then", "options", "code"),
    [
        (server_error("No."), {}, "upstream_error"),
        (TOO_LONG, {}, "context_overflow"),
        (Reply(raw=[], hang=True), {"timeout_ms": 500}, "timeout"),
        (Reply(raw=[], hang=True), {"deadline_ms": 500}, "deadline"),
        (CALL, {"max_steps": 2}, "over_budget"),
        ("Hi", {"max_calls": 1}, "over_budget"),
        ("No JSON", {"output": list[int]}, "bad_output"),
        (server_error("No."), {"verify": {"n": 2}}, "upstream_error"),
        (LOOP, {}, None),
    ],
)
async def test_a_tool_that_ran_is_kept_however_the_turn_ends(then, options, code, autojump_clock):
    async with scripted(CALL, then) as (rt, upstream):
        ended = await ending(rt, message="Refund A1.", session="s", tools=[refund], **options)
        assert (ended.error and ended.error.code) == code
        assert await rt.messages("s") == ended.messages
        asked = len(upstream.requests)
        await ending(rt, message="Refund A1.", session="s", max_calls=1, timeout_ms=500)
    assert texts(ended.messages)[:3] == ["Refund A1.", "", "Refunded."]
    assert "No JSON" not in texts(ended.messages)
    assert "Refunded." in texts(upstream.requests[asked].messages)


async def test_a_fatal_tool_does_not_hide_the_one_that_ran_beside_it():
    async def fatal() -> str:
        await trio.sleep(0.01)
        raise turnward.FatalToolError("The ledger is down.")

    async with scripted(Reply(tool_calls=[("refund", {"order": "A1"}), ("fatal", {})])) as (rt, _):
        ended = await ending(rt, message="Go.", session="s", tools=[refund, fatal])
        assert (ended.outcome, texts(await rt.messages("s"))[2]) == ("failed", "Refunded.")


@pytest.mark.parametrize(
    ("approve", "waits_at", "says"),
    [
        ([hangs], turnward.ApprovalNeeded, "it was not run"),
        ([], turnward.ToolCalled, "may have taken effect"),
    ],
)
async def test_the_history_says_whether_a_call_that_was_stopped_had_begun(approve, waits_at, says):
    async with scripted(calls_then_echoes("hangs")) as (rt, _):
        async with rt.turn(message="Go.", session="s", tools=[hangs], approve=approve) as turn:
            await until(turn, waits_at)
        assert says in turn.ended.messages[2].text


async def test_a_call_that_is_approved_as_its_turn_stops_is_not_run():
    ran = []

    async def refund(order: str) -> None:
        ran.append(order)

    async with scripted(CALL) as (rt, _), rt.turn("Go.", tools=[refund], approve=[refund]) as turn:
        turn.approve(await until(turn, turnward.ApprovalNeeded))
        turn.cancel()
        assert ("not run" in (await turn.result()).messages[1].text, ran) == (True, [])


def test_the_result_of_an_asyncio_tool_that_sees_its_work_through_a_stop_is_kept():
    async def main():
        began = asyncio.Event()

        async def refund(order: str) -> str:
            began.set()
            try:
                await asyncio.sleep(60)
            except asyncio.CancelledError:
                await asyncio.sleep(0)
            return "Refunded."

        async with turnward.open_asyncio_runtime(transport=ScriptedUpstream(CALL)) as rt:
            async with rt.turn("Go.", tools=[refund]) as turn:
                await began.wait()
            return turn.ended

    ended = asyncio.run(main())
    assert (ended.outcome, ended.messages[1].text) == ("cancelled", "Refunded.")


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
async def test_the_calls_of_subagents_are_kept_too(api):
    async with scripted(calls_then_echoes(), api=api) as (rt, _upstream):
        verify = {"n": 2, "generation": "subagent", "strategy": "vote"}
        ended = await ending(rt, message="Refund A1.", session="s", tools=[refund], verify=verify)
        assert (await ending(rt, message="Again.", session="s", tools=[refund])).outcome == "completed"
    assert [message.role for message in ended.messages] == ["user", *["assistant", "tool"] * 2, "assistant"]


@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_an_exchange_that_is_too_large_keeps_its_calls(api):
    async def refund(order: str) -> str:
        return "Refunded. " + "detail " * 900

    replies = Reply(reasoning="hm", tool_calls=[("refund", {"order": "A" * 3_000})]), "Done."
    async with scripted(*replies, api=api, limits={"history_chars": 3_000}) as (rt, _):
        ended = await ending(rt, message="Refund it.", session="s", tools=[refund], guard=False)
        kept = await rt.messages("s")
        assert (await ending(rt, message="Thanks.", session="s", tools=[refund])).outcome == "completed"
    assert (kept[1].tool_calls[0].function.name, kept[2].text[:9]) == ("refund", "Refunded.")
    assert "shortened" in ended.warnings[0]


@pytest.mark.parametrize("seed", seeds(20))
async def test_barge_in_counts_all_that_was_said_across_steps(seed):
    rng = random.Random(seed)
    steps = [rng.choice(["", "Let me look. ", "一 moment 😀"]) for _ in range(rng.randint(1, 3))]
    replies = [Reply(text, reasoning="hm", tool_calls=[("refund", {"order": text})]) for text in steps]
    spoken = "".join(steps) + "It is done."
    keep = rng.randint(0, len(spoken) + 2)
    api = rng.choice(["chat", "messages", "responses"])
    async with scripted(*replies, "It is done.", api=api) as (rt, _):
        async with rt.turn(message="Go.", session="s", tools=[refund]) as turn:
            await turn.result()
        for _ in range(2):
            turn.cancel(keep=keep)
        kept = await rt.messages("s")
        assert (await ending(rt, message="Stop.", session="s", tools=[refund])).outcome == "completed"
    heard = "".join(message.text for message in kept if message.role == "assistant")
    assert heard.removesuffix("[This reply was stopped.]") == spoken[:keep]
    assert texts(kept).count("Refunded.") == len(steps)


async def test_barge_in_during_a_call_cuts_what_was_said_before_it():
    async with scripted(calls_then_echoes("hangs", text="Let me look that up.")) as (rt, _):
        async with rt.turn(message="Where?", session="s", tools=[hangs]) as turn:
            await until(turn, turnward.ToolCalled)
            turn.cancel(keep=6)
        assert texts(turn.ended.messages)[1] == texts(await rt.messages("s"))[1] == "Let me"


def with_a_context_of(chars, otherwise=lambda request: "Noted."):
    return lambda request: TOO_LONG if sum(map(len, texts(request.messages))) > chars else otherwise(request)


@pytest.mark.parametrize("options", [{}, {"verify": {"n": 2}}, {"max_calls": 1}])
async def test_a_session_that_outgrows_the_context_forgets_its_oldest_and_goes_on(options):
    async with scripted(with_a_context_of(100)) as (rt, upstream):
        said = [f"Message {number:02}." for number in range(14)]
        endings = [await ending(rt, message=one, session="s", system="Hi.", **options) for one in said]
        kept = texts(await rt.messages("s"))[::2]
    warned = [ended for ended in endings if ended.warnings]
    assert {ended.outcome for ended in endings} == {"completed"}
    assert 0 < len(warned) <= 4
    assert "outgrew the model's context" in warned[0].warnings[0]
    assert (kept == said[-len(kept) :], len(kept) >= 4) == (True, True)
    assert {request.messages[0].text for request in upstream.requests if request.purpose == "generator"} == {
        "Hi."
    }


async def test_an_overflow_between_steps_runs_no_tool_again():
    ran = []

    async def refund(order: str) -> str:
        ran.append(order)
        return "The refund has been paid into your account in full."

    async with scripted(with_a_context_of(100, calls_then_echoes())) as (rt, _):
        await rt.replace_messages(
            "s", [{"role": role, "content": "x" * 30} for role in ("user", "assistant")]
        )
        events = await run(rt, None, message="Refund A1.", session="s", tools=[refund])
        assert await rt.messages("s") == events[-1].messages
    assert (events[-1].outcome, events[-2].step, ran) == ("completed", 1, ["A1"])


async def test_an_overflow_in_mid_stream_takes_its_text_back():
    first = b'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'
    full = b'data: {"error": {"code": 400, "message": "Context size has been exceeded."}}\n\n'
    async with scripted("Noted.", Reply(raw=[first, full]), "Whole.") as (rt, _):
        await ending(rt, message="One.", session="s")
        assert text_of(await run(rt, None, message="Two.", session="s")) == "Whole."


async def test_a_message_that_cannot_fit_costs_no_history_and_a_callers_conversation_is_never_shortened():
    async with scripted(with_a_context_of(100)) as (rt, upstream):
        for message in ("One.", "Two.", "x" * 200):
            ended = await ending(rt, message=message, session="s")
        assert (ended.error.code, ended.warnings, len(await rt.messages("s"))) == ("context_overflow", [], 4)
        asked = len(upstream.requests)
        await ending(rt, [*await rt.messages("s"), {"role": "user", "content": "x" * 90}])
    assert len(upstream.requests) == asked + 1


async def test_a_result_that_overflows_the_context_is_shortened_and_costs_no_other_exchange():
    async def refund(order: str) -> str:
        return "Refunded." + "x" * 9_000

    async with scripted("Hello.", CALL, with_a_context_of(5_000)) as (rt, _):
        endings = [
            await ending(rt, message=one, session="s", tools=[refund]) for one in ("Hi.", "Go.", "And?")
        ]
        kept = texts(await rt.messages("s"))
    assert [ended.outcome for ended in endings] == ["completed", "failed", "completed"]
    assert (kept[0], kept[4][:9], "shortened" in endings[2].warnings[0]) == ("Hi.", "Refunded.", True)


@pytest.mark.parametrize("message", ["Refund A1.", "Refund A1, which came broken and late. " * 20])
async def test_a_message_that_is_sent_again_and_again_past_the_context_refunds_once(message):
    ran = []

    async def refund(order: str) -> str:
        ran.append(order)
        return "Refunded."

    async def look(page: int) -> str:
        return f"{page} " * 1_000

    def model(request):
        if "Refunded." not in texts(request.messages):
            return CALL
        return Reply(tool_calls=[("look", {"page": request.number})])

    async with scripted(with_a_context_of(12_000, model), guard={"enabled": False}) as (rt, _):
        for _ in range(5):
            ended = await ending(rt, message=message, session="s", tools=[refund, look])
    assert (ended.error.code, ran) == ("context_overflow", ["A1"])


async def test_subagents_that_are_tried_again_are_shown_the_calls_that_they_made():
    ran = []

    async def refund(order: str) -> str:
        ran.append(order)
        return "The refund has been paid."

    verify = {"n": 2, "generation": "subagent", "strategy": "vote"}
    async with scripted(with_a_context_of(320, calls_then_echoes())) as (rt, _):
        await rt.replace_messages(
            "s", [{"role": role, "content": "x" * 65} for role in ("user", "assistant")]
        )
        ended = await ending(rt, message="Refund A1.", session="s", tools=[refund], verify=verify)
    assert (ended.outcome, len(ended.warnings), ran) == ("completed", 1, ["A1", "A1"])


@pytest.mark.parametrize("arguments", [{"order": "A1"}, '{"order": "A1"'])
async def test_a_result_that_the_server_refuses_does_not_break_the_session(arguments):
    def model(request):
        is_filtered = any(text.startswith(("Refunded", "Error")) for text in texts(request.messages))
        return server_error("Content filter.") if is_filtered else "Fine."

    async with scripted(Reply(tool_calls=[("refund", arguments)]), model) as (rt, upstream):
        endings = [
            await ending(rt, message=one, session="s", tools=[refund]) for one in ("Go.", "Hi.", "Hi?")
        ]
    assert [(ended.outcome, len(ended.warnings)) for ended in endings] == [
        ("failed", 0),
        ("completed", 1),
        ("completed", 0),
    ]
    assert "The call was made" in last_conversation(upstream)[2]


async def test_a_result_that_is_too_long_and_refused_is_mended_even_behind_a_turn_that_came_to_nothing():
    async def refund(order: str) -> str:
        return "Rude. " + "x" * 9_000

    def model(request):
        if request.prompt == "Hello?":
            return Reply(raw=[], hang=True)
        is_filtered = any(text.startswith("Rude") for text in texts(request.messages))
        return with_a_context_of(
            5_000, lambda request: server_error("Filtered.") if is_filtered else "Fine."
        )(request)

    async with scripted(CALL, model) as (rt, upstream):
        await ending(rt, message="Go.", session="s", tools=[refund])
        async with rt.turn(message="Hello?", session="s"):
            await upstream.until(lambda: upstream.requests[-1].prompt == "Hello?")
        assert (await ending(rt, message="Hi.", session="s", tools=[refund])).text == "Fine."
        assert texts(await rt.messages("s"))[0] == "Go."


async def test_a_subagents_result_that_the_server_refuses_does_not_break_the_session():
    results = ["Rude.", "Refunded."]

    async def refund(order: str) -> str:
        return results.pop()

    def model(request):
        if "Rude." in texts(request.messages):
            return server_error("Filtered.")
        return "Fine." if request.prompt == "Hi." else calls_then_echoes()(request)

    verify = {"n": 2, "generation": "subagent", "strategy": "vote"}
    async with scripted(model) as (rt, _):
        first = await ending(rt, message="Go.", session="s", tools=[refund], verify=verify)
        second = await ending(rt, message="Hi.", session="s", tools=[refund])
    assert (first.text, second.text) == ("Refunded.", "Fine.")


@pytest.mark.parametrize(("results", "left"), [(["Rude.", "Paid."], []), (["Paid.", "Rude."], ["Paid."])])
async def test_results_are_withheld_from_the_newest_back_until_the_server_answers(results, left):
    history = []
    for number, result in enumerate(results):
        call = {"id": f"call_{number}", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
        history += [
            {"role": "user", "content": "Go."},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": result},
            {"role": "assistant", "content": "[This reply was stopped.]"},
        ]

    def model(request):
        return server_error("Filtered.") if "Rude." in texts(request.messages) else "Fine."

    async with scripted(model) as (rt, _):
        await rt.replace_messages("s", history)
        assert (await ending(rt, message="Hi.", session="s", tools=[refund])).text == "Fine."
        assert [text for text in texts(await rt.messages("s")) if text in results] == left


async def test_a_passing_refusal_destroys_no_result():
    async with scripted(CALL, server_error("No."), server_error("No."), "Fine.") as (rt, _):
        endings = [await ending(rt, message="Go.", session="s", tools=[refund]) for _ in range(2)]
        assert (endings[1].warnings, texts(await rt.messages("s"))[2]) == ([], "Refunded.")


async def test_a_stored_history_has_a_call_before_it_runs_and_in_the_end_has_it_once(tmp_path):
    seen = []

    async def refund(order: str) -> str:
        seen.append([texts(await one.messages("s")) for one in (rt, other)])
        return f"Refunded {order}."

    calls = Reply(tool_calls=[("refund", {"order": "B2"})])
    store = {"history": "stored", "home": tmp_path}
    async with scripted("Hello.", CALL, calls, "Done.", **store) as (rt, _), scripted(**store) as (other, _):
        first = await ending(rt, message="Hi.", session="s")
        ended = await ending(rt, message="Go.", session="s", tools=[refund])
        assert await other.messages("s") == first.messages + ended.messages
    here, elsewhere = seen[1]
    assert (here, elsewhere[4], "may have taken effect" in elsewhere[6]) == (
        ["Hi.", "Hello."],
        "Refunded A1.",
        True,
    )


@pytest.mark.slow
async def test_a_call_that_ran_outlives_a_gateway_that_is_killed(tmp_path):
    store = {"history": "stored", "home": tmp_path}
    flags = [f"--set={key}={value}" for key, value in store.items()]
    async with (
        served_before(ScriptedUpstream(CALL, HANG), *flags) as (url, child),
        turnward.connect(url) as client,
        client.turn(message="Go.", session="s", tools=[refund]) as turn,
    ):
        await until(turn, turnward.ToolReturned)
        child.kill()
        await child.wait()
    async with scripted(**store) as (rt, upstream):
        await ending(rt, message="Go.", session="s", tools=[refund])
    assert upstream.requests[0].messages[1].tool_calls[0].function.name == "refund"


async def test_what_was_said_in_the_step_that_reaches_max_steps_is_kept():
    async with scripted(calls_then_echoes(text="One moment.")) as (rt, _):
        ended = await ending(rt, message="Go.", session="s", tools=[refund], max_steps=1)
    assert (ended.outcome, texts(ended.messages)) == ("over_budget", ["Go.", "One moment."])


def with_a_photo(words):
    url = "data:image/jpeg;base64," + base64.b64encode(bytes(400_000)).decode()
    parts = [{"type": "text", "text": words}, {"type": "image_url", "image_url": {"url": url}}]
    return {"role": "user", "content": parts}


async def test_photos_are_remembered_and_the_oldest_give_way_before_any_words():
    async with scripted("Sorry.", limits={"history_file_bytes": 1_200_000}) as (rt, _):
        for words in ("One.", "Two.", "Three."):
            assert (await ending(rt, message=with_a_photo(words), session="s")).warnings == []
        kept = await rt.messages("s")
        assert texts(kept)[::2] == ["One.\n[image]", "Two.\n[image_url]", "Three.\n[image_url]"]
        await rt.replace_messages("t", kept)
        with pytest.raises(turnward.CallerError, match="history_file_bytes"):
            await rt.replace_messages("t", [with_a_photo("?")] * 3)


@pytest.mark.parametrize(
    ("tool", "arguments", "is_asked"),
    [
        (refund, {"order": 5}, False),
        (REFUND, {"order": 5}, False),
        (REFUND, '{"order": ', False),
        (REFUND, {"order": "A1"}, True),
        ({"name": "refund", "parameters": {"type": "dict"}}, {"order": 5}, True),
    ],
)
async def test_nobody_is_asked_to_approve_arguments_that_do_not_fit(tool, arguments, is_asked):
    async with (
        scripted(Reply(tool_calls=[("refund", arguments)]), "Sorry.") as (rt, _),
        rt.turn("Go.", tools=[tool], approve=["refund"]) as turn,
    ):
        assert bool(await until(turn, turnward.ApprovalNeeded)) == is_asked
    assert bool(turn.ended.warnings) == (is_asked and tool is not REFUND)


async def test_a_turn_that_fails_before_any_tool_began_adds_nothing():
    async with scripted(Reply(tool_calls=[("unknown", {})]), server_error("No."), HANG) as (rt, _):
        ended = await ending(rt, message="Go.", session="s", tools=[refund])
        assert (ended.outcome, await rt.messages("s")) == ("failed", [])
