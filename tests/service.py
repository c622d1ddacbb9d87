"""What the tests of a service with many users share."""

import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import playwright
import pytest
import trio

import turnward
from tests.support import MASTER, broker, gateway, web
from turnward.testing import Reply

REFUND = {
    "name": "refund",
    "parameters": {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]},
}
STORES = ["sqlite", pytest.param("broker", marks=pytest.mark.service)]


def calls_then_echoes(name="refund", arguments=None, text=""):
    """A model that calls one tool, and then repeats its result."""

    def reply(request):
        last = request.messages[-1]
        if last.role == "tool":
            return last.text
        return Reply(text, tool_calls=[(name, {"order": "A1"} if arguments is None else arguments)])

    return reply


async def until(turn, kind):
    async for event in turn:
        if isinstance(event, kind):
            return event
    return None


def texts(messages):
    return [message.text for message in messages]


@asynccontextmanager
async def served_to_master(upstream, **settings):
    async with gateway(upstream, token=MASTER, **settings) as door, master_of(door) as client:
        yield door, client


def master_of(door):
    return turnward.connect(door.url, token=MASTER)


@asynccontextmanager
async def shared_store(kind):
    if kind == "sqlite":
        yield {"home": str(Path("home").absolute()), "history": "stored"}
    else:
        async with broker() as server:
            yield {"broker_url": server.url, "history": "stored"}


@asynccontextmanager
async def two_nodes(kind, upstream, **settings):
    """Yields the master's client of each."""
    async with (
        shared_store(kind) as store,
        served_to_master(upstream, **store, **settings) as (_, one),
        served_to_master(upstream, **store, **settings) as (_, other),
    ):
        yield one, other


async def in_node(door, script):
    """What a script prints, with the browser client, `url`, `sleep`, `post` and `mint` in scope."""
    async with web(door.url) as http:
        Path("turnward.mjs").write_text((await http.get("/turnward.js")).text)
    Path("main.mjs").write_text(
        f"""import {{ Turnward }} from "./turnward.mjs";
        const url = "{door.url}";
        const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
        const headers = {{ authorization: "Bearer {MASTER}" }};
        const post = async (path, body) =>
          (await fetch(url + path, {{ method: "POST", headers, body: JSON.stringify(body) }})).json();
        const mint = async (body) => (await post("/api/tokens", {{ tenant: "ann", ...body }})).token;
        try {{ {script} }} catch (error) {{ console.log(error.code ?? error); }}
        process.exit(0);"""
    )
    node = shutil.which("node") or Path(playwright.__file__).with_name("driver") / "node"
    command = [node, "--experimental-websocket", "--no-warnings", "main.mjs"]
    return (await trio.run_process(command, capture_stdout=True)).stdout.decode().strip()
