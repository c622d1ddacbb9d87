"""Every option goes through every door that offers it, and arrives as it was given.

The cases are made from the declarations, so a new option is tested here with no change to this file.
"""

import json
from contextlib import asynccontextmanager
from pathlib import Path

import mcp
import msgspec
import pytest
from msgspec import inspect

import turnward
from tests.support import asking, gateway, model_env, socket, web
from turnward.actors.generator import Generator
from turnward.actors.selector.actor import Selector
from turnward.protocol import commands, settings
from turnward.protocol.conversation import ModelRequest, Original
from turnward.protocol.formats import FORMATS, body_for
from turnward.protocol.options import (
    AS_FLAG,
    PER_TURN,
    TO_MCP,
    TO_PROXY,
    TO_SELECT,
    TO_VERIFY_ANSWER,
    offered,
    options_in,
)
from turnward.runtime.agent import builtins
from turnward.runtime.core.services import Turns
from turnward.runtime.doors.cli.main import parse
from turnward.runtime.doors.cli.shell import Shell
from turnward.runtime.doors.mcp_server import server_of
from turnward.runtime.settings import sources
from turnward.runtime.settings.sources import all_keys, flatten, nested, run_time_keys
from turnward.testing import ScriptedUpstream

SAMPLES = {
    "base_url": "http://127.0.0.1:9/v1",
    "broker_url": "redis://127.0.0.1:9",
    "criteria": "code_review",
    "checks": ["fine"],
    "fallbacks": ["spare"],
    "routes": {"spare": {"model": "other"}},
    "prices": {"input": 2},
    "params": {"top_p": 0.5},
    "messages": [{"role": "user", "content": "Which?"}],
    "message": "Which?",
    "tools": [{"name": "look"}],
    "approve": ["look"],
    "output": {"type": "object"},
    "checkpoint_steps": [1],
    "name": "code_review",
    "subagent_provider": "spawn",
    "guard": {"repeats": 9},
    "verify": {"n": 2},
    "track": {"patience": 9},
    "presets": {"brief": {"system": "Be brief."}},
    "preset": "deep_verifier",
    "tenant_quota": {"turns": 9},
}
"""For the options that take more than their type says."""
NEEDS = {
    "verifier.base_url": {"verifier.model": "judge"},
    "approve": {"tools": SAMPLES["tools"]},
    "tenant_quota": {"tenant": "ann"},
}
SET_UP = {"checks": {"fine": "true"}}
LEAST = {
    commands.Start: {"messages": SAMPLES["messages"]},
    commands.Select: {"problem": "Which?", "candidates": ["a"]},
    commands.Compare: {"problem": "Which?", "trajectory_a": "a", "trajectory_b": "b"},
    commands.Track: {"problem": "Which?", "steps": ["a"]},
    commands.Criteria: {},
}


def sample(option):
    """A value that the option takes, and that is not its default."""
    if option.name in SAMPLES:
        return SAMPLES[option.name]
    return sample_of(inspect.type_info(option.type), option.default)


def sample_of(kind, default=None):
    match kind:
        case inspect.Metadata():
            return sample_of(kind.type, default)
        case inspect.UnionType():
            return sample_of(kind.types[0], default)
        case inspect.BoolType():
            return not default
        case inspect.LiteralType():
            return next(value for value in kind.values if value != default)
        case inspect.IntType():
            return default + 1 if default else min(kind.le or 50_000, 50_000)
        case inspect.FloatType():
            return 0.125
        case inspect.ListType() | inspect.VarTupleType():
            return [sample_of(kind.item_type)]
        case inspect.DictType():
            return {"key": "value"}
    return "word"


def plain(value):
    return json.loads(msgspec.json.encode(value))


def holds(found, value):
    """A struct that was given some of its keys has the others too."""
    if isinstance(value, dict):
        return all(holds(found[key], inner) for key, inner in value.items())
    return found == value


def option_at(key):
    section, _, name = key.rpartition(".")
    return options_in(options_in(settings.Settings)[section].type if section else settings.Settings)[name]


def setting_at(holder, key):
    for name in key.split("."):
        holder = getattr(holder, name)
    return plain(holder)


def as_text(value):
    return value if isinstance(value, str) else json.dumps(value)


@pytest.mark.parametrize("door", ["argument", "variable", "file"])
def test_every_setting_arrives_from_every_source(door, monkeypatch):
    monkeypatch.delenv("TURNWARD_PRICE_TABLE")
    for key in all_keys():
        value = SET_UP["checks"] if key == "checks" else sample(option_at(key))
        given = {"routes": SAMPLES["routes"], **NEEDS.get(key, {}), key: value}
        with monkeypatch.context() as environment:
            if door == "variable":
                for name, each in given.items():
                    environment.setenv(f"TURNWARD_{name.replace('.', '_').upper()}", as_text(each))
            if door == "file":
                lines = [f"{name} = {json.dumps(each)}\n" for name, each in flatten(nested(given)).items()]
                Path("turnward.toml").write_text("".join(lines))
            loaded = sources.load(nested(given) if door == "argument" else {}, untrusted=())
        assert holds(setting_at(loaded.settings, key), value), key


async def test_a_setting_changes_at_run_time_only_if_it_is_marked_so():
    async with gateway(ScriptedUpstream(), **SET_UP) as door, web(door.url) as http:
        for key in all_keys():
            value = sample(option_at(key))
            response = await http.post("/api/config", json={key: value})
            assert (response.status_code == 200) == (key in run_time_keys()), key
            if response.status_code == 200:
                assert setting_at(door.node.settings, key) == value, key
                await http.post("/api/config", json={key: None})
    assert not any(key.startswith(("limits.", "routes", "token", "api_key")) for key in run_time_keys())


@pytest.fixture
def launched(monkeypatch):
    """The turns that any door of this process has launched, each with the `guard` that it generated under."""
    turns = []
    launch = Turns.launch
    generate = Generator.handle

    def noted(*arguments):
        turns.append(launch(*arguments))
        return turns[-1]

    async def noting_the_guard(generator, call, turn):
        turns[-1].guard = call.draft.value.guard
        await generate(generator, call, turn)

    monkeypatch.setattr(Turns, "launch", noted)
    monkeypatch.setattr(Generator, "handle", noting_the_guard)
    return turns


def cases_of(command):
    """Each option of the command, and each key of each of its sections, with what else it needs."""
    for name, option in options_in(command).items():
        if name in commands.SECTIONS:
            for key, inner in options_in(commands.SECTIONS[name]).items():
                yield name, {name: {key: sample(inner)}}
        elif name != "engine":  # It takes a package of its own, and is tested with that.
            yield name, {name: sample(option), **NEEDS.get(name, {})}


def assert_arrived(live, name, value):
    assert holds(plain(getattr(live.command, name)), value), name
    if name in offered(settings.Settings, PER_TURN) and isinstance(live.command, commands.Generating):
        assert setting_at(live.settings, name) == value, name
    if name == "guard":
        assert holds(plain(live.guard), value), value
    if name in ("verify", "track"):
        assert holds(setting_at(live.settings, name), value), name


@asynccontextmanager
async def by_websocket(door):
    async with socket(door.url) as client:

        async def send(command, fields):
            tag = command.__struct_config__.tag
            await client.raw.send_message(json.dumps({"type": tag, "turn": "t", **fields}))
            started = await client.last("started", "error")
            assert started["type"] == "started", started
            if fields.get("online"):
                await client.send("step")
            await client.last("ended")

        yield send


@asynccontextmanager
async def by_python(api):
    async def send(command, fields):
        if command is commands.Start:
            async with api.turn(**fields) as turn:
                await turn.result()
        elif fields.get("online"):
            async with api.tracking(**fields) as turn:
                await turn.finish()
        else:
            await getattr(api, command.__struct_config__.tag)(**fields)

    yield send


@asynccontextmanager
async def by_client(door):
    async with turnward.connect(door.url) as client, by_python(client) as send:
        yield send


def by_runtime(door):
    return by_python(turnward.Runtime(door.node))


@pytest.mark.parametrize("command", LEAST)
@pytest.mark.parametrize("by", [by_websocket, by_client, by_runtime])
async def test_every_option_of_a_turn_arrives(by, command, launched):
    async with gateway(ScriptedUpstream(), **SET_UP) as door, by(door) as send:
        for name, given in cases_of(command):
            if name == "detach" and by is by_runtime:  # An embedded turn ends with its block.
                continue
            least = {"session": "mine"} if name == "message" else LEAST[command]
            launched.clear()
            await send(command, least | given)
            [live] = launched
            await live.life.wait_for_the_end()
            assert_arrived(live, name, given[name])


async def test_the_proxy_takes_the_options_that_are_marked_for_it_and_no_others(launched):
    async with asking(ScriptedUpstream(), **SET_UP) as ask:
        for name, given in cases_of(commands.Start):
            if given == {"verify": {"generation": "subagent"}}:  # A proxied request has no parent turn.
                continue
            launched.clear()
            response = await ask("chat", turnward={name: given[name]})
            if name in offered(commands.Forward, TO_PROXY):
                assert_arrived(launched[0], name, given[name])
            else:
                assert f"has no option `{name}`" in response.text


@pytest.mark.parametrize("server", FORMATS)
@pytest.mark.parametrize("client", FORMATS)
def test_what_a_turn_adds_to_a_proxied_request_reaches_a_server_of_any_format(client, server):
    history = msgspec.Raw(json.dumps(SAMPLES["messages"]).encode())
    request = ModelRequest(original=Original(client, {FORMATS[client].history: history}, {}), top_p=0.25)
    body = body_for(request, settings.Target(base_url="http://127.0.0.1:9", model="m", api=server))
    assert json.loads(b"".join(body))["top_p"] == 0.25


def test_a_clients_output_limit_of_zero_does_not_lift_ours():
    fields = {"messages": SAMPLES["messages"], "max_tokens": 0}
    original = Original("chat", {name: msgspec.Raw(json.dumps(one)) for name, one in fields.items()}, {})
    request = ModelRequest(original=original, max_output_tokens=100)
    body = body_for(request, settings.Target(base_url="http://127.0.0.1:9", model="m", api="responses"))
    assert json.loads(b"".join(body))["max_output_tokens"] == 100


@pytest.fixture
def drawn_with(monkeypatch):
    """The `verify` settings that the Selector was sent."""
    sent = []
    handle = Selector.handle

    async def noted(selector, call, turn):
        sent.append(call.options)
        return await handle(selector, call, turn)

    monkeypatch.setattr(Selector, "handle", noted)
    return sent


@pytest.mark.parametrize(
    ("tool", "least", "offer"),
    [
        ("verify_answer", {"question": "Which?"}, TO_VERIFY_ANSWER),
        ("verifier_select", LEAST[commands.Select], TO_SELECT),
    ],
)
async def test_every_option_of_a_tool_arrives_over_mcp(tool, least, offer, launched, drawn_with):
    async with gateway(ScriptedUpstream(), **SET_UP) as door, mcp.Client(server_of(door.turns)) as client:
        for name, option in offered(settings.VerifySettings, offer).items():
            result = await client.call_tool(tool, least | {name: sample(option)})
            assert not result.is_error, result.content
            assert setting_at(drawn_with[-1], name) == sample(option), name
        for name, option in offered(commands.Invoke, TO_MCP).items():
            await client.call_tool(tool, least | {name: sample(option)})
            assert_arrived(launched[-1], name, sample(option))


async def test_every_flag_of_ask_arrives(launched, monkeypatch):
    async with ScriptedUpstream().serve() as base_url:
        for name, value in model_env(base_url).items():
            monkeypatch.setenv(name, value)
        for name, option in offered(settings.VerifySettings, AS_FLAG).items():
            value = sample(option)
            flag = ["-n" if name == "n" else f"--{name.replace('_', '-')}"]
            if value is False:
                flag = [flag[0].replace("--", "--no-")]
            elif value is not True:
                flag.append(",".join(value) if isinstance(value, list) else str(value))
            arguments = parse(["ask", "Which?", *flag])
            assert await arguments.run(Shell(arguments)) == 0
            assert setting_at(launched[-1].settings.verify, name) == value, name


def schema_of(option):
    """Its type and bounds, whether or not it may be left out. A candidate stands for its form as a text."""
    candidate = msgspec.json.schema(commands.Candidate)
    assert {"type": "string"} in candidate["anyOf"]

    def members(schema):
        if schema.get("anyOf") == candidate["anyOf"]:
            return [{"type": "string"}]
        if schema.get("items") == candidate:
            schema = schema | {"items": {"type": "string"}}
        if "anyOf" in schema:
            return [member for inner in schema["anyOf"] for member in members(inner)]
        return [{key: value for key, value in schema.items() if key != "description"}]

    return [member for member in members(msgspec.json.schema(option.type)) if member != {"type": "null"}]


@pytest.mark.parametrize(
    ("repeats", "declares", "narrower"),
    [
        (builtins.Question, settings.VerifySettings, {"criteria"}),
        (builtins.Choice, commands.Select, {"criteria", "problem"}),
        (builtins.Pair, commands.Compare, {"criteria", "problem"}),
        (builtins.Trajectory, commands.Track, {"problem", "steps", "checkpoint_steps"}),
        (commands.Select, settings.VerifySettings, set()),
        (commands.Start, settings.Settings, {"model", "guard", "verify", "track"}),
    ],
)
def test_a_field_that_repeats_an_option_has_its_type(repeats, declares, narrower):
    """A tool may offer a model fewer forms of an option, and leave some bounds to the command."""
    ours = options_in(repeats)
    theirs = options_in(declares)
    differ = {
        name for name in ours.keys() & theirs.keys() if schema_of(ours[name]) != schema_of(theirs[name])
    }
    assert differ == narrower


def test_the_help_of_a_flag_gives_its_bounds(capsys):
    with pytest.raises(SystemExit):
        parse(["ask", "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "from 1 to 64 (default: 3)" in shown
    assert "scores this much, from 0 to 1" in shown
