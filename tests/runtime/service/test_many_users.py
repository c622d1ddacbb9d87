"""One service, many users: their contexts, their tokens, their results, and erasing one of them."""

import asyncio
import contextvars
import json
import sys
from pathlib import Path

import httpx
import pydantic
import pytest
import trio
from fastapi import FastAPI

import turnward
from tests.service import (
    STORES,
    calls_then_echoes,
    in_node,
    served_to_master,
    shared_store,
    texts,
    two_nodes,
    until,
)
from tests.support import (
    HANG,
    LOOP,
    MASTER,
    bearer,
    ending,
    gateway,
    mint,
    scripted,
    tenant,
    web,
)
from turnward.testing import Reply, ScriptedUpstream

USER = contextvars.ContextVar("user", default="nobody")


async def who_async() -> str:
    return USER.get()


def who_plain() -> str:
    return USER.get()


@pytest.mark.parametrize("tool", [who_async, who_plain])
@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("loop", ["trio", "asyncio", "threads"])
async def test_a_tool_runs_in_the_context_of_the_task_that_started_its_turn(loop, is_remote, tool):
    users = ["bob", "carol"]

    async def ask(api, user):
        USER.set(user)
        return (await ending(api, "Who?", tools=[tool])).text

    async def with_trio(opening):
        USER.set("alice")
        async with opening() as api:
            return [await ask(api, user) for user in users]

    async def with_asyncio(opening):
        USER.set("alice")
        async with opening() as api:
            return await asyncio.gather(*(ask(api, user) for user in users))

    def with_threads(opening):
        USER.set("alice")
        with opening() as api:
            for user in users:
                USER.set(user)
                with api.turn("Who?", tools=[tool]) as turn:
                    yield turn.result().text

    connect, embed, serve = {
        "trio": (turnward.connect, turnward.open_runtime, lambda opening: trio.run(with_trio, opening)),
        "asyncio": (
            turnward.connect_asyncio,
            turnward.open_asyncio_runtime,
            lambda opening: asyncio.run(with_asyncio(opening)),
        ),
        "threads": (
            turnward.connect_sync,
            turnward.open_sync_runtime,
            lambda opening: [*with_threads(opening)],
        ),
    }[loop]
    model = calls_then_echoes(tool.__name__, {})
    async with gateway(ScriptedUpstream(model)) as door:

        def opening():
            return connect(door.url) if is_remote else embed(transport=ScriptedUpstream(model))

        assert await trio.to_thread.run_sync(serve, opening) == users


TRACED = """
import asyncio, json, sys, turnward
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from tests.service import calls_then_echoes, served_to_master
from turnward.runtime.observe import tracer
from turnward.testing import ScriptedUpstream
import tests.support, trio

spans, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(spans))
trace.set_tracer_provider(provider)
tests.support.open_node = tracer.open_traced_node

def refund(order: str) -> None:
    with trace.get_tracer("app").start_as_current_span("UPDATE orders"):
        pass

def report():
    made = spans.get_finished_spans()
    names = {span.context.span_id: span.name for span in made}
    parents = {span.name: span.parent and names.get(span.parent.span_id) for span in made}
    [turn] = [span for span in made if span.name == "invoke_agent turnward"]
    traces = {span.context.trace_id for span in made}
    print(json.dumps([parents, len(traces), len(made), dict(turn.attributes)]))
    spans.clear()

async def main():
    async with served_to_master(ScriptedUpstream(calls_then_echoes()), trace_text=True) as (door, client):
        for api in (turnward.Runtime(door.node), client):
            await tests.support.ending(api, "Go.", system="Be kind.", tools=[refund])
            report()

trio.run(main)
"""


@pytest.mark.slow
async def test_a_tools_spans_are_inside_its_call_even_with_no_span_around_the_turn(monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    lines = (await trio.run_process([sys.executable, "-c", TRACED], capture_stdout=True)).stdout.splitlines()
    assert len(lines) == 2
    for parents, traces, count, of_the_turn in map(json.loads, lines):
        assert (parents["UPDATE orders"], traces, count) == ("execute_tool refund", 1, 5)
        assert (parents["execute_tool refund"], of_the_turn["turnward.outcome"]) == (
            "invoke_agent turnward",
            "completed",
        )
        assert "Be kind." in of_the_turn["gen_ai.input.messages"]


async def test_two_tenants_use_the_same_names_over_one_master_connection():
    upstream = ScriptedUpstream(lambda request: Reply(request.prompt, hang=True))
    names = {"session": "s", "turn": "t"}
    async with (
        served_to_master(upstream) as (door, master),
        master.turn(message="Ann's", tenant="ann", **names) as anns,
        master.turn(message="Bob's", tenant="bob", **names) as bobs,
        tenant(door, "bob") as bob,
    ):
        assert [(await until(turn, turnward.Delta)).text[:3] for turn in (anns, bobs)] == ["Ann", "Bob"]
        anns.cancel(keep=1)
        assert ((await anns.result()).tenant, (await master.usage("bob")).running) == ("ann", 1)
        assert (texts(await master.messages("s", tenant="ann")), await master.messages("s")) == (
            ["Ann's", "A"],
            [],
        )
        await master.revoke("carol")
        with pytest.raises(turnward.CallerError, match="Use `replaces`"):
            await ending(master, message="Again", tenant="bob", session="s")
        with pytest.raises(turnward.CallerError, match="needs a `session`"):
            await ending(master, message="Again", tenant="bob")
        await bob.start(tenant="ann")
        assert (await bob.last())["code"] == "forbidden"


async def test_the_operators_turn_for_a_tenant_has_its_checks_and_outlives_a_revocation():
    async with served_to_master(ScriptedUpstream(), checks={"fine": "true"}) as (_, master):
        await master.revoke("ann")
        assert (await master.select("Which?", ["a"], checks=["fine"], tenant="ann")).passed == [True]


@pytest.mark.parametrize("door", ["runtime", "client"])
async def test_minting_revoking_usage_and_erasing_are_methods_for_threads_too(door):
    def manage(url, settings):
        opening = (
            turnward.connect_sync(url, token=MASTER)
            if door == "client"
            else turnward.open_sync_runtime(**settings)
        )
        with (
            opening as api,
            turnward.connect_sync(url, token=api.mint("a/b?", session="s", ttl_s=60)) as user,
        ):
            with user.turn(message="Hi") as turn:
                turn.result()
            seen = [api.usage("a/b?").total.turns, len(api.messages("s", tenant="a/b?"))]
            api.revoke("a/b?")
            with pytest.raises(turnward.CallerError, match="revoked"):
                user.messages("s")
            api.erase("a/b?")
            return [*seen, api.usage_by_tenant(), api.messages("s", tenant="a/b?")]

    async with shared_store("sqlite") as store, gateway(ScriptedUpstream(), token=MASTER, **store) as served:
        assert await trio.to_thread.run_sync(manage, served.url, store | {"token": MASTER}) == [1, 2, {}, []]


@pytest.mark.parametrize("kind", [*STORES, pytest.param("memory", marks=pytest.mark.service)])
async def test_erasing_a_tenant_reaches_every_node_and_no_other_tenant(kind):
    def model(request):
        return {"Loop": LOOP, "Hang": HANG}.get(request.prompt, f"Noted: {request.prompt}")

    async def leave_traces(client, name):
        await ending(
            client, message=f"{name}'s passport", session=f"{name}'s", turn="t", detach=True, tenant=name
        )
        await ending(client, "Loop", tenant=name)
        await client.select("Which?", ["a", "b"], tenant=name)

    async def tenants_shown(http):
        lists = [(await http.get(f"/api/search/{kind}")).json()["rows"] for kind in ("hits", "turns")]
        usage = (await http.get("/api/usage")).json()["tenants"]
        return [{row["tenant"] for row in rows} for rows in lists] + [set(usage)]

    upstream = ScriptedUpstream(model)
    async with shared_store("broker" if kind == "memory" else kind) as store:
        store["history"] = "memory" if kind == "memory" else "stored"
        async with (
            served_to_master(upstream, **store) as (door, there),
            served_to_master(upstream, **store) as (_, here),
            web(door.url, headers=bearer(MASTER)) as http,
        ):
            token = await there.mint("ann")
            for name in ("ann", "bob"):
                await leave_traces(there, name)
            await door.node.admin.activity.flush()
            assert await tenants_shown(http) == [{"ann", "bob"}] * 3
            async with there.turn(message="Hang", session="other", tenant="ann") as running:
                await until(running, turnward.Delta)
                await here.erase("ann")
                assert ((await running.result()).outcome, upstream.open) == ("cancelled", 0)
            assert await tenants_shown(http) == [{"bob"}] * 3
            assert [await there.messages(session, tenant="ann") for session in ("ann's", "other")] == [[], []]
            assert len(await there.messages("bob's", tenant="bob")) == 2
            assert (await http.get("/api/usage", headers=bearer(token))).status_code == 401
            assert not any(b"ann's passport" in file.read_bytes() for file in Path().glob("home/*.sqlite3"))
            cached = [
                (await there.select("Which?", ["a", "b"], tenant=name)).calls for name in ("ann", "bob")
            ]
            assert (cached[0] > 0, cached[1]) == (True, 0)
            with pytest.raises(turnward.CallerError, match="No such detached turn"):
                async with there.resume("t", "ann's", tenant="ann") as turn:
                    await turn.result()


async def test_an_erase_that_could_not_reach_a_store_says_so(tmp_path):
    async with scripted(home=tmp_path, history="stored") as (rt, _):
        await ending(rt, message="Hi", session="s", tenant="ann")
        (tmp_path / "history.sqlite3").write_bytes(b"not a database" * 100)
        with pytest.raises(turnward.OperatorError, match=r"history\.sqlite3"):
            await rt.erase("ann")
        assert await rt.usage_by_tenant() == {}


async def test_the_python_client_renews_its_token_before_it_expires_and_after_a_revocation():
    fetched = []
    renewed = trio.Event()
    async with served_to_master(ScriptedUpstream(HANG, "Hello.")) as (door, master):

        def fetch():
            fetched.append(True)
            if len(fetched) == 2:
                trio.from_thread.run_sync(renewed.set)
            return master.mint("ann", ttl_s=1 if len(fetched) == 1 else 60)

        async with turnward.connect(door.url, token=fetch) as ann:
            async with ann.turn(message="Hi.", session="s") as first:
                await renewed.wait()
                await trio.sleep(0.4)
                assert (await ending(ann, message="Stop.", session="s", replaces=first.name)).text == "Hello."
            assert len(fetched) == 2
            await master.revoke("ann")
            async with trio.open_nursery() as nursery:
                for _ in range(3):
                    nursery.start_soon(ending, ann, "Hi.")
    assert len(fetched) == 3


@pytest.mark.parametrize(("then", "says"), [("bob", "another tenant"), (None, "The login is down")])
async def test_a_token_that_cannot_be_renewed_refuses_the_turn_and_says_why(then, says):
    names = ["ann", then]
    async with served_to_master(ScriptedUpstream()) as (door, master):

        async def fetch():
            if not (name := names.pop(0)):
                raise OSError("The login is down.")
            return await mint(door, name)

        async with turnward.connect(door.url, token=fetch) as ann:
            await master.revoke("ann")
            with pytest.raises(turnward.CallerError, match=f"revoked.*{says}"):
                await ending(ann, "Hi.")


@pytest.mark.service
async def test_the_browser_client_renews_its_token_and_uses_the_session_that_it_is_bound_to():
    script = """
        let fetched = 0;
        const token = () => mint({ session: "chat", ttl_s: ++fetched > 1 ? 60 : 1 });
        const client = new Turnward({ url, token });
        const first = client.start({ message: "Hi." });
        await sleep(1300);
        const before = fetched;
        const second = client.start({ message: "Stop.", replaces: first.name });
        console.log(before, (await second.result()).outcome, second.session, fetched);"""
    async with gateway(ScriptedUpstream(HANG, "Hello."), token=MASTER) as door:
        assert await in_node(door, script) == "2 completed chat 2"


@pytest.mark.service
async def test_the_browser_client_sends_a_turn_again_if_its_renewal_was_missed():
    script = """
        let fetched = 0;
        const fresh = () => (++fetched === 1 ? mint({ ttl_s: 0.5 }) : sleep(700).then(() => mint({})));
        const client = new Turnward({ url, token: fresh });
        const first = client.start({ message: "Hi." });
        await sleep(700);
        const second = client.start({ message: "Stop.", replaces: first.name });
        console.log((await second.result()).text, fetched);"""
    async with gateway(ScriptedUpstream(HANG, "Hello."), token=MASTER) as door:
        assert await in_node(door, script) == "Hello. 2"


@pytest.mark.service
async def test_the_browser_client_gives_all_that_was_said_across_steps():
    script = """
        const client = new Turnward({ url, token: await mint({}) });
        const turn = client.start({ message: "Hi.", tools: [{ name: "refund" }] });
        for await (const event of turn) if (event.type === "tool_call") turn.toolResult(event.id, "Done.");
        console.log(`${turn.spoken}|${turn.text}`);"""
    async with gateway(ScriptedUpstream(calls_then_echoes(text="One moment. ")), token=MASTER) as door:
        assert await in_node(door, script) == "One moment. Done.|Done."


async def test_results_are_plain_data_that_fastapi_can_return():
    class Ticket(pydantic.BaseModel):
        title: str

    async with scripted('{"title": "Login"}', LOOP) as (rt, _):
        ended = await ending(
            rt, message="File it.", session="s", output=Ticket, verify={"n": 2}, tenant="ann"
        )
        results = [
            ended,
            ended.verdict,
            ended.usage,
            await rt.compare("Which?", "a", "b"),
            await rt.track("Done?", ["a"]),
            await rt.criteria("code_review"),
            await rt.usage("ann"),
            turnward.Failure("busy", "Later."),
            *await rt.messages("s", tenant="ann"),
            (await ending(rt, "Loop.")).hit,
            *await rt.hits(),
        ]
    app = FastAPI()
    app.get("/bare")(lambda: results)
    app.get("/list", response_model=list)(lambda: results)
    app.get("/typed", response_model=turnward.Ended[Ticket])(lambda: ended)
    app.get("/verdict", response_model=turnward.Verdict)(lambda: ended.verdict)
    plain = json.loads(json.dumps([result.to_dict() for result in results]))
    async with web("http://app", transport=httpx.ASGITransport(app)) as http:
        served = [(await http.get(path)).json() for path in ("/bare", "/list", "/typed", "/verdict")]
        assert (served, (await http.get("/openapi.json")).status_code) == ([plain, plain, *plain[:2]], 200)
    assert ended.to_dict()["output"] == ended.to_dict()["verdict"]["output"] == {"title": "Login"}


async def test_a_tool_can_erase_the_tenant_of_its_own_turn(tmp_path):
    async def forget_me() -> None:
        await rt.erase("ann")

    async with scripted("Noted.", calls_then_echoes("forget_me", {}), home=tmp_path, history="stored") as (
        rt,
        _,
    ):
        for message in ("My passport is X123.", "Forget me."):
            ended = await ending(rt, message=message, session="s", tools=[forget_me], tenant="ann")
    assert ended.error.message == "The turn's tenant was erased."
    assert not any(b"X123" in file.read_bytes() for file in tmp_path.glob("*.sqlite3"))


async def test_nothing_is_read_or_written_for_a_tenant_while_it_is_being_erased():
    stopping = trio.Event()
    refused = trio.Event()

    async def refund(order: str) -> None:
        try:
            await trio.sleep_forever()
        finally:
            stopping.set()
            with trio.CancelScope(shield=True):
                await refused.wait()

    async with (
        scripted(calls_then_echoes(), "Hello.") as (rt, _),
        rt.turn("Go.", tools=[refund], tenant="ann") as turn,
    ):
        await until(turn, turnward.ToolCalled)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(rt.erase, "ann")
            await stopping.wait()
            with pytest.raises(turnward.TurnwardError, match="being erased"):
                await ending(rt, message="Hi.", session="s", tenant="ann")
            with pytest.raises(turnward.TurnwardError, match="being erased"):
                await rt.replace_messages("s", [], tenant="ann")
            refused.set()
        assert (await ending(rt, "Hi.", tenant="ann")).outcome == "completed"


@pytest.mark.parametrize("kind", STORES)
async def test_a_turn_can_replace_whichever_is_adding_to_its_session_on_any_node(kind):
    upstream = ScriptedUpstream(lambda request: HANG if request.prompt == "Hang" else "Hello.")
    async with two_nodes(kind, upstream) as (one, other):
        for client in (one, other):
            async with one.turn(message="Hang", session="s") as first:
                await until(first, turnward.Delta)
                second = await ending(client, message="Hi.", session="s", replaces="*")
                assert ((await first.result()).error.code, second.text) == ("replaced", "Hello.")
        assert texts(await other.messages("s")) == ["Hang", "Thinking", "Hi.", "Hello."] * 2
