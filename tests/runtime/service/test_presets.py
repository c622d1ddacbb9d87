"""The operator defines an assistant, and a token that is bound to it can do nothing else."""

from pathlib import Path

import jwt
import pytest

import turnward
from tests.batches import commands
from tests.service import REFUND, calls_then_echoes, served_to_master, until
from tests.support import ASK, HANG, MASTER, PATHS, ROOT, ending, gateway, scripted, tenant, web
from turnward.protocol.commands import Start
from turnward.protocol.options import options_in
from turnward.runtime.settings import sources
from turnward.testing import ScriptedUpstream

SUPPORT = {
    "system": "Be kind.",
    "model": "small",
    "temperature": 0.25,
    "tools": [REFUND],
    "approve": ["refund"],
}
PRESETS = {"support": SUPPORT, "plain": {}}


async def test_a_turn_takes_what_it_leaves_out_from_its_preset_and_cannot_take_away_an_approval():
    async def refund(order: str) -> str:
        return "Refunded."

    preset = SUPPORT | {"params": {"top_p": 0.5, "seed": 1}}
    async with scripted(calls_then_echoes(), presets={"support": preset}) as (rt, upstream):
        own = {
            "system": "Be brief.",
            "temperature": 1,
            "params": {"seed": 2},
            "approve": [],
            "tools": [refund],
        }
        async with rt.turn("Refund A1.", preset="support", **own) as turn:
            turn.approve(await until(turn, turnward.ApprovalNeeded))
            assert (await turn.result()).text == "Refunded."
    body = upstream.requests[0].body
    assert body["messages"][0]["content"] == "Be kind.\n\nBe brief."
    assert [body[key] for key in ("model", "temperature", "top_p", "seed")] == ["small", 1, 0.5, 2]
    assert len(body["tools"]) == 1


@pytest.mark.parametrize(
    ("own", "drawn"), [(None, 2), (True, 2), ({"seed": 1}, 2), ({"n": 4}, 4), (False, 1)]
)
async def test_a_section_is_laid_over_the_presets_key_by_key(own, drawn):
    async with scripted(presets={"two": {"verify": {"n": 2}}}) as (rt, _):
        assert (await ending(rt, "Why?", preset="two", verify=own)).usage.generator.calls == drawn


async def test_deep_verifier_can_be_changed_like_any_preset_and_an_unknown_one_lists_the_rest():
    async with scripted(presets={"deep_verifier": {"model": "large"}, **PRESETS}) as (rt, upstream):
        await ending(rt, "Why?", preset="deep_verifier")
        with pytest.raises(turnward.CallerError, match="There are: deep_verifier, support, plain"):
            await ending(rt, "Why?", preset="suport")
    body = upstream.requests[0].body
    assert (body["model"], len(body["tools"])) == ("large", 5)


@pytest.mark.parametrize(
    ("presets", "says"),
    [
        ({"a": {"sytem": "x"}}, "`presets.a`: A preset cannot hold `sytem`"),
        ({"a": {"session": "x"}}, "cannot hold `session`"),
        ({"a": {"temperature": 9}}, "temperature"),
        ({"a": {"guard": {"repaets": 9}}}, "repaets"),
        ({"a": {"tools": [{"name": "a b"}]}}, "name"),
        ({"a": {"tools": [REFUND, {"name": "b", "approve": []}]}}, r"tools\[1\].*approve"),
        ({"a": {"tools": [REFUND, REFUND]}}, "Two tools are named 'refund'"),
        ({"a": {"tools": [{"name": "b", "parameters": {"type": "int"}}]}}, "of 'b' is not a JSON Schema"),
        ({"a": {"output": {"type": "objct"}}}, "`output` is not a JSON Schema"),
        ({"a.b": {"system": "x"}}, "cannot hold a dot"),
        ({"a b": {}}, "only letters"),
    ],
)
def test_a_bad_preset_is_refused_as_the_settings_load(presets, says):
    with pytest.raises(turnward.TurnwardError, match=says):
        sources.load({"presets": presets})


def test_a_preset_comes_from_files_variables_and_flags_alike(monkeypatch):
    schema = "{ properties = { 'a.b' = {}, token = { type = 'string' } } }"
    Path("turnward.toml").write_text(f"[presets.empty]\n[presets.my_bot]\noutput = {schema}\nverify.seed = 1")
    monkeypatch.setenv("TURNWARD_PRESETS_MY_BOT_VERIFY_N", "2")
    monkeypatch.setenv("TURNWARD_PRESETS_MY_BOT_TOOL_TIMEOUT_MS", "5")
    typed = {"system": "[Rules] 1", "guard": "false", "params.top_p": "0.5", "approve": '["a"]'}
    flags = {f"presets.my_bot.{key}": sources.from_text(f"presets.my_bot.{key}", typed[key]) for key in typed}
    assert sources.load(sources.nested(flags)).settings.presets == {
        "empty": {},
        "my_bot": {
            "output": {"properties": {"a.b": {}, "token": {"type": "string"}}},
            "verify": {"seed": 1, "n": 2},
            "tool_timeout_ms": 5,
            "system": "[Rules] 1",
            "guard": False,
            "params": {"top_p": 0.5},
            "approve": ["a"],
        },
    }


@pytest.mark.parametrize(("preset", "drawn"), [("system=Hi", 1), ("verify.n=2", 2)])
async def test_ask_takes_a_preset(preset, drawn):
    upstream = ScriptedUpstream("Because.")
    async with commands(upstream) as command:
        await command("ask", "Why?", "--preset", "mine", "--set", f"presets.mine.{preset}")
    assert [request.purpose for request in upstream.requests].count("generator") == drawn


async def test_a_bound_token_talks_to_its_assistant_with_approval_and_barge_in():
    upstream = ScriptedUpstream(calls_then_echoes())
    async with (
        gateway(upstream, token=MASTER, presets=PRESETS) as door,
        tenant(door, "ann", preset="support") as ann,
    ):
        await ann.send("start", session="s", message="Refund A1.", detach=True)
        call = await ann.last("approval_needed")
        await ann.send("approval", session="s", id=call["id"], allow=True)
        await ann.last("tool_call")
        await ann.send("tool_result", session="s", id=call["id"], content="Refunded.")
        assert (await ann.last())["text"] == "Refunded."
        await ann.http.post("/api/cancel", json={"session": "s", "turn": "t", "keep": 3})
        history = (await ann.http.get("/api/sessions/s/messages")).text
    assert (upstream.requests[0].messages[0].text, upstream.requests[0].body["model"]) == (
        "Be kind.",
        "small",
    )
    assert ('"Ref"' in history, "Be kind." in history) == (True, False)


async def test_a_bound_token_can_do_nothing_else():
    allowed = {"turn", "session", "message", "replaces", "detach"}
    values = {"messages": ASK, "preset": "support", "tenant": "ann", "output": {}, "traceparent": "x"}
    values |= {"system": "", "model": "small", "guard": False, "verify": False, "track": False}
    values |= {"auto_verify": False, "builtin_tools": []}
    fields = {
        name: values.get(name, 1 if option.default is None else option.default)
        for name, option in options_in(Start).items()
        if name not in allowed
    }
    call = {"id": "c", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
    attempts = [
        *(
            ("start", {"message": None if name == "messages" else "Hi", name: fields[name]})
            for name in fields
        ),
        ("start", {"message": {"role": "user", "content": "Hi", "tool_calls": [call]}}),
        ("start", {"message": {"role": "user", "content": [{"type": "tool_result"}]}}),
        ("select", {"problem": "?", "candidates": ["a"]}),
        ("compare", {"problem": "?", "trajectory_a": "a", "trajectory_b": "b"}),
        ("track", {"problem": "?", "steps": ["a"]}),
        ("criteria", {}),
        ("step", {"text": "a"}),
    ]
    open_routes = {"/api/health", "/turnward.js", "/turnward.d.ts", "/login", "/logout", "/api/cancel"}
    async with (
        gateway(upstream := ScriptedUpstream(), token=MASTER, presets=PRESETS) as door,
        tenant(door, "ann", preset="support") as ann,
    ):
        for kind, given in attempts:
            await ann.send(kind, **given)
            assert (await ann.last()).get("code") == "forbidden", (kind, given)
        assert set(PATHS.values()) < {route.path_format for route in door._app.routes}
        for route in [route for route in door._app.routes if route.path_format not in open_routes]:
            path = route.path_format.format_map(dict.fromkeys(route.param_convertors, "s"))
            for method in route.methods - {"HEAD"}:
                status = (await ann.http.request(method, path, json={"messages": ASK})).status_code
                assert status == (200 if (method, path) == ("GET", "/api/sessions/s/messages") else 403), path
        assert "grant" not in jwt.decode(ann.token, options={"verify_signature": False})
    assert upstream.requests == []


async def test_a_bound_token_cannot_answer_a_turn_that_the_operator_started_for_its_tenant():
    async with (
        served_to_master(ScriptedUpstream(calls_then_echoes()), presets=PRESETS) as (door, master),
        tenant(door, "ann", preset="support") as ann,
        master.turn("Go.", tenant="ann", session="s", turn="t", detach=True, preset="support") as turn,
    ):
        call = await until(turn, turnward.ApprovalNeeded)
        for kind, fields in [("approval", {"id": call.id, "allow": True}), ("resume", {})]:
            await ann.send(kind, session="s", **fields)
            assert (await ann.last())["code"] == "forbidden"
        turn.deny(call.id, "No.")
        assert "denied" in (await turn.result()).text


async def test_a_presets_checks_and_rubric_serve_a_bound_token_and_its_checks_no_other():
    verify = {"n": 1, "checks": ["fine"], "criteria": str(ROOT / "criteria/code_review.md")}
    settings = {"token": MASTER, "checks": {"fine": "true"}, "presets": {"checked": {"verify": verify}}}
    async with (
        gateway(ScriptedUpstream(), **settings) as door,
        tenant(door, "ann", preset="checked") as ann,
        tenant(door, "bob") as bob,
    ):
        await ann.send("start", message="Hi")
        await bob.send("start", message="Hi", preset="checked")
        assert ((await ann.last())["verdict"]["passed"], (await bob.last())["code"]) == ([True], "forbidden")


async def test_the_python_client_runs_a_bound_presets_tool_and_an_unknown_preset_gets_no_token():
    def refund(order: str) -> str:
        return f"Refunded {order}."

    presets = {"support": {"tools": [REFUND]}}
    async with served_to_master(ScriptedUpstream(calls_then_echoes()), presets=presets) as (door, master):
        async with turnward.connect(door.url, token=await master.mint("ann", preset="support")) as ann:
            ended = await ending(ann, message="Refund A1.", tools=[refund], traceparent="00-a-b-01")
        with pytest.raises(turnward.CallerError, match="no preset 'suport'"):
            await master.mint("ann", preset="suport")
    assert ended.text == "Refunded A1."


async def test_a_page_of_an_allowed_origin_can_read_responses_and_refusals_and_no_other_can():
    ours = "http://127.0.0.1:8000"
    asking = {"access-control-request-method": "GET", "access-control-request-headers": "authorization"}
    async with (
        gateway(ScriptedUpstream(HANG), token=MASTER, allowed_origins=[ours]) as door,
        tenant(door, "ann") as ann,
        web(door.url) as nobody,
    ):
        path = "/api/sessions/s/messages"
        responses = [
            await nobody.options(path, headers={"origin": ours, **asking}),
            await ann.http.get(path, headers={"origin": ours}),
            await nobody.get(path, headers={"origin": ours}),
            await nobody.options(path, headers={"origin": "http://127.0.0.1:9", **asking}),
        ]
    seen = [(one.status_code, one.headers.get("access-control-allow-origin")) for one in responses]
    assert seen == [(200, ours), (200, ours), (401, ours), (403, None)]
    assert not any("access-control-allow-credentials" in one.headers for one in responses)


@pytest.mark.parametrize(
    ("preset", "says"),
    [
        ({"approve": ["refnud"], "tools": [REFUND]}, "'refnud', which is not among its tools"),
        ({"verify": {"checks": ["nope"]}}, "no check 'nope'"),
        ({"verify": {"criteria": "missing.md"}}, "missing"),
    ],
)
async def test_no_token_is_bound_to_a_preset_whose_every_turn_would_fail(preset, says):
    async with scripted(token=MASTER, presets={"mine": preset}) as (rt, _):
        with pytest.raises(turnward.TurnwardError, match=f"presets.mine.*{says}"):
            await rt.mint("ann", preset="mine")


async def test_the_flags_of_ask_win_over_a_preset_and_keep_its_checks():
    checked = {"checks__no": "false", "presets__p__verify__checks": '["no"]', "presets__p__model": "small"}
    async with commands(upstream := ScriptedUpstream("Because.")) as command:
        done = await command("ask", "Why?", "--preset", "p", "-n", 1, "--check", "true", **checked)
        with_tools = await command("ask", "Why?", "--preset", "p", presets__p__tools='[{"name": "a"}]')
    assert (done.status, [request.body["model"] for request in upstream.requests]) == (1, ["m"])
    assert "neither run nor approve" in with_tools.err
