"""What the gateway tells the page: routes' health, stops, logins, periods and rendered answers."""

import html
import random
import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio

import turnward
from tests.repositories import attempts
from tests.runs import records, running
from tests.support import (
    ASK,
    HANG,
    LOOP,
    MASTER,
    ROOT,
    bearer,
    eventually,
    gateway,
    seeds,
    served,
    socket,
    tenant,
    web,
)
from turnward.actors.guard.watch import RULES
from turnward.protocol.conversation import ModelRequest
from turnward.protocol.errors import CODES
from turnward.protocol.runs import RunLimits
from turnward.protocol.tenancy import SessionKey, TurnKey
from turnward.runtime.cluster import session_stops
from turnward.runtime.doors.gateway.monitor.markdown import rendered
from turnward.runtime.flows.live_run import REMEMBERED, LiveRun
from turnward.runtime.state.journal import MinuteKey, SqliteJournal
from turnward.testing import Reply, ScriptedUpstream


async def turn(door, **fields):
    async with socket(door.url) as client:
        await client.start(**fields)
        return await client.last()


async def health(door):
    async with web(door.url) as http:
        return {route["name"]: route["state"] for route in (await http.get("/api/overview")).json()["routes"]}


@pytest.mark.parametrize(
    ("reply", "options", "state"),
    [
        ("Fine", {}, "answering"),
        (LOOP, {}, "answering"),
        (Reply(status=404), {}, "failing"),
        (Reply(status=404), {"model": "invented"}, "failing"),
        (Reply(status=400), {}, "refusing"),
        (Reply(hang=True), {"timeout_ms": 100}, "failing"),
        (Reply(hang=True), {"deadline_ms": 200}, "failing"),
        pytest.param(HANG, {"deadline_ms": 2_000}, "failing", marks=pytest.mark.slow),
        ("Fine", {"max_tokens": 1}, "not_asked"),
    ],
)
async def test_a_route_is_as_its_latest_requests_went(reply, options, state):
    async with gateway(ScriptedUpstream(reply), routes={"spare": {}}, fallbacks=["spare"]) as door:
        for _ in range(2):
            await turn(door, **options)
        assert await health(door) == {"default": state, "spare": "not_asked"}


@pytest.mark.parametrize(
    ("reply", "options", "state"),
    [
        (Reply(hang=True), {"verify": {"n": 3}, "deadline_ms": 200}, "answering"),
        (Reply(hang=True), {"timeout_ms": 1}, "answering"),
        (Reply(status=404), {"model": "invented"}, "refusing"),
    ],
)
async def test_one_callers_choice_does_not_make_a_route_that_answers_failing(reply, options, state):
    async with gateway(ScriptedUpstream("Fine", reply)) as door:
        await turn(door)
        await turn(door, **options)
        assert await health(door) == {"default": state}


async def test_a_routes_failure_is_shown_without_its_key():
    upstream = ScriptedUpstream(Reply("Bad key: sk-a-long-secret", status=401))
    async with gateway(upstream, api_key="sk-a-long-secret") as door, web(door.url) as http:
        await turn(door)
        shown = (await http.get("/api/overview")).text
    assert "Bad key" in shown and "a-long-secret" not in shown


async def test_a_stop_holds_one_tenants_session_at_every_door_until_it_runs_out(monkeypatch):
    upstream = ScriptedUpstream(HANG, "Fine")
    async with (
        gateway(upstream, token=MASTER) as door,
        web(door.url, headers=bearer(MASTER)) as operator,
        tenant(door, "ann") as ann,
        tenant(door, "bob") as bob,
    ):
        await ann.start(session="s")
        await ann.until("delta")
        assert (await ann.http.post("/api/stop", json={"session": "s"})).status_code == 403
        await operator.post("/api/stop?tenant=ann", json={"session": "s"})
        proxied = await ann.http.post(
            "/v1/messages", json={"model": "m", "messages": ASK}, headers={"x-turnward-session": "s"}
        )
        assert (proxied.status_code, (await ann.last())["outcome"]) == (400, "cancelled")
        assert ("An operator stopped" in proxied.text, len(upstream.requests)) == (True, 1)
        await bob.start(session="s")
        assert (await bob.last())["outcome"] == "completed"
        monkeypatch.setattr(session_stops, "time", SimpleNamespace(time=lambda: time.time() + 601))
        await ann.start(session="s")
        assert (await ann.last())["outcome"] == "completed"


async def test_a_stop_outlives_a_restart_but_not_its_tenant():
    settings = {"home": "home", "token": MASTER}
    async with gateway(ScriptedUpstream(), **settings) as door, web(door.url, headers=bearer(MASTER)) as http:
        await http.post("/api/stop?tenant=ann", json={"session": "s"})
    async with (
        gateway(ScriptedUpstream(), **settings) as door,
        turnward.connect(door.url, token=MASTER) as rt,
    ):
        with pytest.raises(turnward.OperatorError, match="An operator stopped"):
            await rt.verify("Why?", session="s", tenant="ann")
        await rt.erase("ann")
        assert (await rt.verify("Why?", session="s", tenant="ann")).best == "ok"


async def test_a_logout_ends_that_login_alone_and_outlives_a_restart():
    async def statuses(door):
        async with web(door.url) as http:
            responses = [
                await http.get("/api/state", headers={"cookie": f"turnward={one}"}) for one in cookies
            ]
        return [response.status_code for response in responses]

    settings = {"home": "home", "token": MASTER}
    async with gateway(ScriptedUpstream(), **settings) as door, web(door.url) as http:
        cookies = [(await http.post("/login", data={"token": MASTER})).cookies["turnward"] for _ in range(2)]
        cookies += [cookies[0].replace(".1", ".2", 1), "", "a.b.c"]
        assert await statuses(door) == [200, 200, 401, 401, 401]
        await http.post("/logout")
        assert await statuses(door) == [200, 401, 401, 401, 401]
    async with gateway(ScriptedUpstream(), **settings) as door:
        assert await statuses(door) == [200, 401, 401, 401, 401]


async def test_each_period_has_its_own_minutes():
    now = int(time.time()) // 60 * 60
    hours_ago = {1: 0.5, 10: 5, 100: 100, 1_000: 170}
    minutes = {}
    for turns, hours in hours_ago.items():
        start = now - int(hours * 3_600)
        minutes[MinuteKey(start, "earlier")] = b'{"start": %d, "turns": %d}' % (start, turns)
    await SqliteJournal("home").append([], minutes, 60)
    async with gateway(ScriptedUpstream(), home="home") as door, web(door.url) as http:
        for period, turns, bars in [("week", 111, 56), ("day", 11, 48), ("hour", 1, 60)]:
            overview = (await http.get("/api/overview", params={"period": period})).json()
            assert overview["totals"]["turns"] == sum(bar["turns"] for bar in overview["bars"]) == turns
            assert (len(overview["bars"]), len(overview["minutes"])) == (bars, 60)
        for path in ("overview?period=year", "search/hits?sort=cost", "search/runs?limit=0"):
            assert "In the query" in (await http.get(f"/api/{path}")).json()["error"]["message"]


async def test_names_are_exact_unless_case_is_to_be_ignored():
    async with gateway(ScriptedUpstream()) as door, web(door.url) as http:
        for name in ("acme", "Acme", None):
            await turn(door, session="s", tenant=name)
        for query, tenants in {
            "tenant=Acme": ["Acme"],
            "tenant=ACME&ignore_case=true": ["Acme", "acme"],
            "tenant=": [None],
        }.items():
            for kind in ("sessions", "turns"):
                rows = (await http.get(f"/api/search/{kind}?{query}")).json()["rows"]
                assert [row["tenant"] for row in rows] == tenants


async def test_a_retried_hit_has_recovered_only_if_its_reply_came_to_an_end():
    async def recoveries():
        found = [hit["recovered"] for hit in (await http.get("/api/hits")).json()["hits"]]
        return found if found.count(None) == 1 else None

    upstream = ScriptedUpstream(LOOP, "Fine", LOOP)
    async with gateway(upstream, guard={"on_hit": "retry"}) as door, web(door.url) as http:
        assert [(await turn(door))["outcome"] for _ in range(2)] == ["completed", "guarded"]
        assert await eventually(recoveries) == [True, False, None]


async def test_a_candidate_that_fails_after_its_retry_has_not_recovered():
    async def recoveries():
        hits = (await http.get("/api/hits")).json()["hits"]
        return [hit["recovered"] for hit in hits if hit["recovered"] is not None]

    upstream = ScriptedUpstream(LOOP, Reply(status=400), "Fine")
    async with gateway(upstream, guard={"on_hit": "retry"}) as door, web(door.url) as http:
        assert (await turn(door, verify={"n": 2, "accept": 0.5}))["outcome"] == "completed"
        assert await eventually(recoveries) == [False]


@pytest.mark.slow
async def test_a_runs_session_shows_its_own_guard_and_only_a_stop_of_it_ends_the_run():
    async def running_sessions():
        return (await http.get("/api/search/sessions?running=true")).json()["rows"]

    code = "up(); input()\nwhile True: ask(headers={'x-turnward-session': 's'}); time.sleep(0.1)"
    async with (
        served() as (_, url),
        web(url) as http,
        running(ScriptedUpstream(), "--set guard.enabled=false", code) as child,
    ):
        await http.post("/api/stop", json={"session": "s"})
        await trio.sleep(1.5)  # Until the run has read the store.
        await child.stdin.send_all(b"\n")
        [row] = await eventually(running_sessions)
        assert (row["watching"], row["state"]["runs"]) == ("guard_off", [records()[0]["id"]])
        await http.post("/api/stop", json={"session": "another"})
        await trio.sleep(1.5)
        assert records()[0]["outcome"] is None
        await http.post("/api/stop", json={"session": "s"})
        assert await child.wait() == 143


async def test_an_agent_that_is_warned_and_goes_on_has_not_recovered_and_its_stop_is_the_card():
    async def fates():
        return [(hit["retried"], hit["recovered"]) for hit in (await http.get("/api/hits")).json()["hits"]]

    call = {"id": "call", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    step = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call", "content": "No"},
    ]
    upstream = ScriptedUpstream(Reply(tool_calls=[("look", {})]), strict=False)
    async with gateway(upstream, guard={"on_hit": "retry"}) as door, web(door.url) as http:
        await http.post("/v1/chat/completions", json={"model": "m", "messages": ASK + 5 * step})
        assert await fates() == [(True, True)]
        await http.post("/v1/chat/completions", json={"model": "m", "messages": ASK + 6 * step})
        assert await fates() == [(True, False), (False, None)]
        assert not (await http.get("/api/overview")).json()["card"]["retried"]
        assert not any(row.get("recovered") for row in (await http.get("/api/search/turns")).json()["rows"])


@pytest.mark.slow
@pytest.mark.usefixtures("repository")
@pytest.mark.parametrize("name", ["run-", "-attempt-0"])
async def test_an_attempt_that_has_ended_is_not_running_and_a_stop_of_any_session_ends_the_run(name):
    async def only_the_runs_own():
        rows = (await http.get("/api/search/sessions")).json()["rows"]
        running = [row for row in rows if row["running_seconds"] is not None]
        is_so = (len(rows), len(running)) == (2, 1) and running[0]["session"].startswith("run-")
        return [row for row in rows if name in row["session"]] if is_so else None

    async def carry_out():
        code = "ask() if os.environ['TURNWARD_ATTEMPT'] == '0' else time.sleep(100)"
        assert (await attempts("--attempts 2 --check false", code)).ending == ("cancelled", 143)

    async with served() as (_, url), web(url) as http, trio.open_nursery() as nursery:
        nursery.start_soon(carry_out)
        [row] = await eventually(only_the_runs_own)
        await http.post("/api/stop", json={"session": row["session"]})


@pytest.mark.slow
async def test_a_stop_of_the_first_of_a_runs_many_sessions_ends_it():
    code = "[ask(headers={'x-turnward-session': f's{n}'}) for n in range(60)]; up(); time.sleep(100)"
    async with served() as (_, url), web(url) as http, running(ScriptedUpstream(), "", code) as child:
        await http.post("/api/stop", json={"session": "s0"})
        with trio.fail_after(20):
            assert await child.wait() == 143


async def test_a_run_knows_a_session_that_it_shows_after_it_has_forgotten_its_turns():
    run = LiveRun("id", RunLimits(), print)
    first, second = SessionKey(None, "first"), SessionKey(None, "second")
    for number, session in enumerate([first] + [second] * REMEMBERED):
        run.own_part.take_in(TurnKey(session, str(number)), ModelRequest())
    assert [run.has_used(key.session) for key in run.standing_turns()] == [True, True]


async def test_a_record_that_cannot_be_read_is_counted():
    Path("home/runs/abc").mkdir(parents=True)
    await trio.Path("home/runs/abc/record.json").write_text("{")
    async with gateway(ScriptedUpstream(), home="home") as door, web(door.url) as http:
        assert (await http.get("/api/search/runs")).json()["unreadable"] == 1
        assert "cannot be read" in (await http.get("/api/runs/abc")).text
        for id in ("other", "%2E%2E"):
            assert (await http.post(f"/api/runs/{id}/stop")).status_code == 404


def shown(text):
    return html.unescape(re.sub("<[^>]*>", "", rendered(text))).strip()


AS_WRITTEN = [
    "17*3*2",
    "2**3**2",
    "2 * 3 * 4",
    "(a+b)*c*(d+e)",
    "长*宽*高",
    "__init__",
    "_private_",
    "f(*args, **kwargs)",
    "src/**/*.py",
    r"C:\temp\_new",
    r"\\host\share",
    r"\(a_1 + b_1\)",
    r"$x^* + \{y^*\}$",
    "handlers[0](event)",
    "char *p = (char*) q;",
    "int **p; char** argv",
    "$[0,1](x)$",
    "(*a)*(b*)",
    '"**" or "**"',
    "&amp;",
    "<b>",
]


@pytest.mark.parametrize("seed", seeds(5))
def test_code_and_mathematics_in_prose_stay_as_written(seed):
    rng = random.Random(seed)
    for _ in range(100):
        text = rng.choice([" ", ", then ", "\n"]).join(rng.choices(AS_WRITTEN, k=rng.randint(1, 5)))
        assert shown(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "$$\nx\n- y\n=\n0\n$$",
        "\\[\na \\\\\n+ b\n\\]",
        "$$\na = b\n\n- c\n$$",
        "\\begin{align}\na = b\n\n- c\n\\end{align}",
        "[Note]: yes",
        "> 5",
        ">50% of users",
        "def f(*args, **kw): return x**",
        ">>> x",
        "So $$x\n- y = 0$$",
        "| a |\n|-|\n| $\\|v\\|$ |",
        "| a | b |\n|-|-|\n|| x | y |",
        "| a | b |\n|-|-|\n| |x| | y |",
    ],
)
def test_lines_that_markdown_would_swallow_stay_as_written(text):
    assert shown(text) == text


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("**注意：**这是**重点**。", "<strong>注意：</strong>这是<strong>重点</strong>。"),
        ("**注意：**Python 慢，**不要**用", "<strong>注意：</strong>Python 慢，<strong>不要</strong>用"),
        ("It costs $5, or **$6** with tax.", "<strong>$6</strong>"),
        ("It is **17*3** and *so* on.", "<strong>17*3</strong> and <em>so</em>"),
        ("**B) Paris** (or *so*)", "<strong>B) Paris</strong> (or <em>so</em>)"),
        ("def f():\n    return 1", "\n\xa0\xa0\xa0\xa0return 1"),
        ("> Quoted\n>\n> on", "<blockquote>\n<p>Quoted</p>\n<p>on"),
        ("**O(n log(n))** **Step 1) Go**", "<strong>O(n log(n))</strong> <strong>Step 1) Go</strong>"),
        (">**/app/server.py**", "<blockquote>\n<p><strong>/app/server.py</strong>"),
        ("Price: $$\n\n## B ($$)\nPrice: $$", "<h2>B ($$)</h2>"),
        ("Price: $$\n\n- Good\n\nPrice: $$", "<li>Good</li>"),
        ("**ii) So** *very **big** now*", "<strong>ii) So</strong> <em>very <strong>big</strong> now</em>"),
        ("1. a\n5. b", '<li value="5">b'),
        ("| a | b |\n|-|-|\n| 1 | 2 |", "<td>2</td>"),
        ("[docs](http://docs.invalid)", 'target="_blank" rel="noopener noreferrer">docs'),
    ],
)
def test_what_is_plainly_markdown_is_rendered(text, part):
    assert part in rendered(text)


def test_the_page_has_words_for_every_code_and_rule():
    words = (ROOT / "runtime/doors/gateway/page/codes.js").read_text("utf-8")
    wanted = [f"error.{code}" for code in CODES]
    wanted += [f"{kind}.{rule.name}" for rule in RULES for kind in ("rule", "ruleName")]
    assert [key for key in wanted if f'"{key}":' not in words] == []
