"""Runs `turnward run` in front of a scripted server, with a small agent that does as it is told."""

import json
import os
import re
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support import cli, eventually, process
from turnward.testing import Reply

PRELUDE = """
import json, os, signal, subprocess, sys, threading, time, urllib.error, urllib.request

def post(url, body, key="the-agents-own-key", **headers):
    headers |= {"authorization": f"Bearer {key}", "content-type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    try:
        return json.load(urllib.request.urlopen(request))
    except urllib.error.HTTPError as error:
        return json.load(error)

def ask(prompt="Why?", model="m", variable="OPENAI_BASE_URL", key="the-agents-own-key", headers={}, **more):
    body = {"model": model, "messages": [{"role": "user", "content": prompt}], **more}
    return post(os.environ[variable] + "/chat/completions", body, key, **headers)

def up():
    print("up", flush=True)

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
"""
FOR_EVER = "while True: ask()"


def agent(code):
    return [sys.executable, "-S", "-c", PRELUDE + code]


def everywhere(url):
    """Every vendor's variable is ours, so that nothing can leave this machine."""
    return {"OPENAI_BASE_URL": url, "ANTHROPIC_BASE_URL": url.removesuffix("/v1"), "DEEPSEEK_BASE_URL": url}


def costing(prompt=1_000, completion=0, text="Fine", **more):
    """A reply of Chat Completions that reports this usage."""
    usage = {"prompt_tokens": prompt, "completion_tokens": completion, **more}
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": "stop"}
    events = [json.dumps({"choices": [choice]}), json.dumps({"choices": [], "usage": usage}), "[DONE]"]
    return Reply(raw=[f"data: {event}\n\n".encode() for event in events])


def records():
    found = Path(os.environ["XDG_STATE_HOME"]).glob("turnward/runs/*/record.json")
    return sorted((json.loads(path.read_text()) for path in found), key=lambda record: record["started"])


class Done(NamedTuple):
    status: int
    out: str
    err: str
    record: dict | None

    @property
    def ending(self):
        assert self.record["exit_status"] == self.status, self.err
        return self.record["outcome"], self.status


async def run(upstream, flags, command, **env):
    """`flags` may be one string. A command that is a string is the small agent's code."""
    flags = flags.split() if isinstance(flags, str) else flags
    command = agent(command) if isinstance(command, str) else command
    before = len(records())
    async with upstream.serve() as url:
        variables = everywhere(url) | {name: re.sub("^URL", url, value) for name, value in env.items()}
        status, out, err = await cli("run", *flags, "--", *command, **variables)
    return Done(status, out, err, records()[-1] if len(records()) > before else None)


@asynccontextmanager
async def running(upstream, flags, code, **options):
    """Yields turnward's process, once the agent has called `up`."""
    async with (
        upstream.serve() as url,
        process("run", *flags.split(), "--", *agent(code), **everywhere(url) | options) as child,
    ):
        assert b"up" in await child.stdout.receive_some()
        yield child


def family_of(child):
    return psutil.Process(child.pid).children(recursive=True)


def alive(processes):
    def is_alive(one):
        try:
            return one.is_running() and one.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [one for one in processes if is_alive(one)]


async def until(condition):
    async def probe():
        return condition()

    return await eventually(probe)


def script(path, text):
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return str(path)
