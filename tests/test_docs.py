"""The manual's examples, run as a reader would run them, against a scripted model."""

import json
import os
import re
import runpy
import shutil
import sys
from pathlib import Path
from socket import create_server
from typing import get_origin, get_type_hints, is_typeddict

import pytest
import trio
import uvicorn

import turnward
from tests.runs import script
from tests.service import calls_then_echoes
from tests.support import HANG, ROOT, TURNWARD, examples, gateway, model_env, unavailable, web
from turnward.protocol.settings import Route
from turnward.runtime.settings import sources
from turnward.runtime.settings.sources import all_keys
from turnward.testing import ScriptedUpstream

PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
RUN_BY_TEST_TUTORIAL = {
    ("docs/tutorial.md", "console"),
    ("docs/tutorial.md", "python"),
    ("README.md", "console"),
}


def every(language):
    return [
        pytest.param(example, id=f"{Path(page).stem}-{number}")
        for page in PAGES
        if (page, language) not in RUN_BY_TEST_TUTORIAL
        for number, example in enumerate(examples(page, language))
    ]


async def output_of(command, base_url):
    path = f"{Path(TURNWARD).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, **model_env(base_url), "PATH": path}
    done = await trio.run_process(
        command,
        shell=isinstance(command, str),
        env=env,
        capture_stdout=True,
        capture_stderr=True,
        check=False,
    )
    assert done.stderr.decode() == ""
    return done.stdout.decode()


PRINTS = {
    "verdict.score, verdict.reason": r"Mercury 0\.9\d* It earns 0\.90\.\n",
    "tools=[distance_from_sun]": r"Mercury\nMercury\n",
    "providers=": r"Answer \d to Why\?\n",
    'strategy="vote"': r"\{'mercury': 3\} 3 agreed\n",
    "case turnward.Delta": r"Mercury\ncompleted, 2 tokens\n",
    '"on_hit": "retry"': r"completed Mercury\n",
    "output=Planet": r"Planet\(name='Mars', moons=2\)\n",
    "except turnward.CallerError": r"Mend the request: .*`\$\.candidates`\n",
    "from openai import": r"Mercury 0\.9\d*\n",
    "after=started.seq": r"Mercury\n",
    "tools=[refund]": r"Refunded A1\.\n",
    "keep=4": r"Merc\n",
    "rt.select(\n": r"0 Venus \[0\.9\d*, 0\.9\d*, 0\.9\d*\]\n",
    "rt.mint": r"3\n",
    "rt.erase": r"1 \[\]\n",
    "rt.tracking": r"\[0\.9\d*\]\n",
    "\nassert ": "",
}
"""By a piece of each example, all that it prints."""


def mercury_or_mars(request):
    if request.prompt == "Refund A1.":
        return calls_then_echoes()(request)
    return '{"name": "Mars", "moons": 2}' if "response_format" in request.body else "Mercury"


@pytest.mark.parametrize("code", [case for case in every("python") if "FastAPI" not in case.values[0]])
async def test_a_python_example_prints_what_it_should(code):
    [expected] = [pattern for piece, pattern in PRINTS.items() if piece in code]
    async with gateway(ScriptedUpstream(mercury_or_mars, judge=lambda text: 0.9001)) as door:
        code = code.replace("127.0.0.1:8765", door.url.removeprefix("http://"))
        printed = await output_of([sys.executable, "-c", code], door.node.settings.base_url)
    assert re.fullmatch(expected, printed), printed


@pytest.mark.parametrize("transcript", every("console"))
async def test_a_console_example_prints_what_it_shows(transcript):
    async with ScriptedUpstream("Mercury").serve() as base_url:
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", transcript, re.MULTILINE):
            pattern = ".*".join(map(re.escape, shown.split("...")))
            assert re.fullmatch(pattern, printed := await output_of(command, base_url), re.DOTALL), printed


def with_programs(monkeypatch, **programs):
    for name, text in programs.items():
        script(f"bin/{name.replace('_', '-')}", f"#!/bin/sh\n{text}")
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{Path(TURNWARD).parent}:{os.environ['PATH']}")


@pytest.mark.slow
@pytest.mark.parametrize(("codex", "status"), [("touch fixed", 0), ("true", 83)])
async def test_the_ci_job_is_green_only_if_the_tests_pass(monkeypatch, codex, status):
    with_programs(monkeypatch, codex=codex, pytest="test -f fixed")
    [job] = examples("docs/runs.md", "yaml")
    command = " ".join(re.search(r"run: >\n(.*?)\n      - ", job, re.DOTALL)[1].split())
    env = os.environ | {"RUNNER_TEMP": ".", "HOME": "."}
    done = await trio.run_process(command, shell=True, env=env, check=False, capture_stderr=True)
    assert (done.returncode, json.loads(Path("run.json").read_text())["exit_status"]) == (status, status)


@pytest.mark.slow
@pytest.mark.parametrize("line", "".join(examples("docs/attempts.md", "sh")).splitlines())
async def test_each_line_for_attempts_leaves_the_fix(monkeypatch, repository, line):
    second_time = 'echo "$TURNWARD_ATTEMPT" > result'
    tests = 'case "$*" in ci|sync) touch installed;; *) grep -q 1 result;; esac'
    monkeypatch.chdir(repository.parent)
    with_programs(monkeypatch, claude=second_time, codex=second_time, pytest=tests, npm=tests, uv=tests)
    monkeypatch.chdir(repository)
    Path(".env").touch()
    await trio.run_process(line, shell=True, capture_stderr=True)
    assert (Path("result").read_text(), Path("installed").exists()) == ("1\n", False)


@pytest.mark.service
async def test_the_lines_for_slack_and_the_desktop_deliver_the_text(monkeypatch):
    if not (shutil.which("jq") and shutil.which("curl")):
        unavailable("jq or curl is not installed")
    with_programs(monkeypatch, notify_send='echo "$2" > shown')
    slack = ScriptedUpstream(strict=False)
    async with slack.serve() as url:
        env = os.environ | {"SLACK_WEBHOOK_URL": url, "no_proxy": "*", "HOME": "."}
        for line in examples("docs/runs.md", "sh")[1].splitlines():
            await trio.run_process(f"{line}; turnward run -- true", shell=True, env=env, capture_stderr=True)
    text = "turnward: the run true ended unguarded. No request came through."
    assert ([request.body for request in slack.requests], Path("shown").read_text()) == (
        [{"text": text}],
        f"{text}\n",
    )


async def test_the_fastapi_example_answers_and_stops_the_model_when_its_client_leaves(monkeypatch):
    upstream = ScriptedUpstream(lambda request: HANG if request.prompt == "Hang" else "Mercury")
    [code] = [code for code in examples("docs/embedding.md", "python") if "FastAPI" in code]
    Path("service.py").write_text(code)
    server = uvicorn.Server(uvicorn.Config(runpy.run_path("service.py")["app"], log_config=None, ws="none"))
    listener = create_server(("127.0.0.1", 0))
    client = web(f"http://127.0.0.1:{listener.getsockname()[1]}")
    async with upstream.serve() as base_url, client, trio.open_nursery() as nursery:
        for name, value in model_env(base_url).items():
            monkeypatch.setenv(name, value)
        nursery.start_soon(trio.to_thread.run_sync, server.run, [listener])
        try:
            assert (await client.get("/best?question=Which")).json()["answer"] == "Mercury"
            assert (await client.get("/stream?question=Which")).text == "Mercury"
            async with client.stream("GET", "/stream?question=Hang"):
                await upstream.until(lambda: upstream.open)
            await upstream.until(lambda: not upstream.open)
        finally:
            server.should_exit = True


@pytest.mark.parametrize(("language", "file"), [("toml", "turnward.toml"), ("dotenv", ".env")])
def test_the_settings_files_load(language, file, monkeypatch):
    monkeypatch.delenv("TURNWARD_PRICE_TABLE")
    for case in every(language):
        Path(file).write_text(text := case.values[0])
        assert list(sources.load({}).sources.values()) == [file] * text.count("=")


def test_the_reference_lists_every_setting():
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    of_a_route = {f"verifier.{name}" for name in Route.__struct_fields__}
    assert [key for key in all_keys() if f"| `{key}` |" not in reference and key not in of_a_route] == []


INHERITED = {*dir(Exception), *dir(tuple), "aclose"}
"""What public classes get from classes that are not ours."""


@pytest.mark.parametrize("module", [turnward, turnward.testing], ids=lambda module: module.__name__)
def test_the_reference_lists_every_public_name_with_its_fields_and_methods(module):
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    entries = dict(re.findall(r"^#### `([\w.]+)`\n(.*?)(?=^#|\Z)", reference, re.MULTILINE | re.DOTALL))
    missing = []
    for name in set(module.__all__) - {"testing"}:
        value = getattr(module, name)
        if is_typeddict(value) or get_origin(value):
            assert f"| `{name}` |" in reference or f"- `{name}` is " in reference, name
            continue
        entry = entries[f"{module.__name__}.{name}"]
        if isinstance(value, type):
            members = {*dir(value), *get_type_hints(value)} - INHERITED
            public = [member for member in members if not member.startswith("_")]
            missing += [(name, one) for one in public if not re.search(rf"`(async )?{one}\b", entry)]
    assert missing == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", (ROOT / page).read_text("utf-8")):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
