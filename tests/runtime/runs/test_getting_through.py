"""Where a run's requests and keys go, and what its folder may decide."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs import PRELUDE, run, script
from tests.support import LOOP, cli, process
from turnward.runtime.runs.agents import agent_in
from turnward.runtime.runs.agents.base import Invocation
from turnward.runtime.runs.agents.claude_code import redirect as redirect_claude
from turnward.runtime.runs.agents.codex import redirect as redirect_codex
from turnward.runtime.runs.agents.shims import path_with_shims
from turnward.runtime.runs.ways import OWN_URLS, CannotGuard, Ways, name_of
from turnward.testing import ScriptedUpstream

slow = pytest.mark.slow
CODEX = f"""#!{sys.executable} -S
{PRELUDE}
urls = [word.partition("=")[2] for word in sys.argv if "base_url=" in word]
os.environ["URL"] = json.loads(urls[-1])
ask(variable="URL")
"""
"""It takes its base URL as Codex does, from the last argument that has one."""


def path_with(name, text):
    return f"{Path(script(f'bin/{name}', text)).parent}:{os.environ['PATH']}"


@slow
async def test_a_key_follows_the_older_variable_if_only_that_is_set():
    upstream = ScriptedUpstream()
    code = "ask(); ask(variable='OPENAI_API_BASE')"
    done = await run(upstream, "", code, OPENAI_BASE_URL="", OPENAI_API_BASE="URL")
    assert (len(upstream.requests), done.record["turns"]) == (2, 2)
    assert "as OPENAI_API_BASE says" in done.err.splitlines()[0]


@slow
async def test_each_variable_leads_where_it_led():
    usual = ScriptedUpstream()
    older = ScriptedUpstream()
    async with older.serve() as url:
        await run(usual, "", "ask('usual'); ask('older', variable='OPENAI_API_BASE')", OPENAI_API_BASE=url)
    assert [request.prompt for request in usual.requests + older.requests] == ["usual", "older"]


@slow
@pytest.mark.parametrize(("line", "arrived"), [("OPENAI_API_KEY=key-in-dotenv", 1), ("", 0)])
async def test_a_key_in_dotenv_goes_to_the_server_beside_it_and_in_doubt_nowhere(line, arrived):
    theirs = ScriptedUpstream()
    async with theirs.serve() as url:
        Path(".env").write_text(f"OPENAI_BASE_URL={url}\r\n{line}\r\n", "utf-8-sig")
        done = await run(ScriptedUpstream(), "", "print(ask(key='key-in-dotenv'))", OPENAI_BASE_URL="")
    assert (len(theirs.requests), "Export OPENAI_BASE_URL" in done.out) == (arrived, not arrived)


@slow
@pytest.mark.parametrize("env", [{}, {"TURNWARD_BASE_URL": "URL", "TURNWARD_API": "messages"}])
async def test_a_client_that_expects_the_version_in_anthropics_url_gets_through(env):
    upstream = ScriptedUpstream("Fine")
    body = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Why?"}]}
    code = f"url = os.environ['ANTHROPIC_BASE_URL']; print(post(url + '/messages', {body}))\n"
    code += f"print(post(url + '/messages/count_tokens', {body}))"
    done = await run(upstream, "", code, **env)
    assert (upstream.requests[0].path, "Fine" in done.out) == ("/v1/messages", True)
    assert done.out.endswith("{'input_tokens': 10}\n")
    assert done.err.startswith("turnward: Requests go to http://127.0.0.1") == bool(env)


@pytest.mark.parametrize(
    ("command", "found"),
    [
        ("codex exec", ("codex", 0)),
        ("timeout -s KILL 2h env A=codex nice -n 5 /opt/bin/codex exec", ("codex", 9)),
        ("npx -y @openai/codex@latest exec", ("codex", 2)),
        ("sudo -u ci claude -p codex", ("claude", 3)),
        ("uv run -- gemini", ("gemini", 3)),
        ("timeout 5 echo codex", None),
        ("python agent.py --use codex", None),
        ("time -p stdbuf -o L caffeinate -s /opt/claude", ("claude", 7)),
        ("npm exec --package @openai/codex -- codex exec", ("codex", 5)),
        ("bunx -p @openai/codex codex exec", ("codex", 3)),
        ("pnpm -C web --package @openai/codex dlx codex", ("codex", 6)),
        ("gtimeout -s KILL 1h /opt/codex", ("codex", 4)),
        ("uv run -p python3.12 codex", ("codex", 4)),
        ("uv run time -p codex exec", ("codex", 4)),
        ("sh -c codex", None),
        ("env -v ./bench.sh codex", None),
    ],
)
def test_an_agent_is_found_behind_wrappers_and_not_among_another_programs_arguments(command, found):
    assert agent_in(command.split()) == found


@pytest.mark.parametrize(
    ("flags", "command"),
    [
        ("", ["sh", "-c", "CODEX_HOME=. codex exec -c model_provider=own"]),
        pytest.param(
            "", ["timeout", "9", "env", "CODEX_HOME=.", "codex", "-cmodel_provider=own"], marks=slow
        ),
        pytest.param("--agent codex", ["env", "CODEX_HOME=.", "./renamed", "-p", "night"], marks=slow),
        pytest.param(
            "--agent codex", ["env", "CODEX_HOME=.", sys.executable, "renamed", "-pnight"], marks=slow
        ),
    ],
)
async def test_codex_is_guarded_however_it_is_started_and_its_key_goes_to_its_own_provider(flags, command):
    script("renamed", CODEX)
    path = path_with("codex", CODEX)
    theirs = ScriptedUpstream()
    other = ScriptedUpstream()
    async with theirs.serve() as url:
        Path("config.toml").write_text(f'[model_providers.own]\r\nbase_url = "{url}"\r\n', "utf-8-sig")
        Path("night.config.toml").write_text('model_provider = "own"')
        done = await run(other, f"--strict {flags}", command, PATH=path, HOME=os.getcwd())
    assert (done.ending, len(theirs.requests), other.requests) == (("finished", 0), 1, [])


@pytest.fixture
def ways(tmp_path):
    return Ways("http://127.0.0.1:1/secret", tmp_path, False)


def led_to(ways, url):
    return ways.onward(url.removeprefix(ways.root).split("/")[1])


def test_codexs_own_argument_is_overruled_and_followed(ways):
    given = ["exec", "--config=openai_base_url='http://gateway/v1'", "--", "-c", "model_provider=prompt"]
    arguments, url = redirect_codex(Invocation(given, {"HOME": "."}), ways)
    assert (arguments[:2], arguments[-3:], url) == (given[:2], given[-3:], "http://gateway/v1")
    assert led_to(ways, json.loads(arguments[3].partition("=")[2])) == url
    assert redirect_codex(Invocation(arguments, {"HOME": "."}), ways).arguments == arguments


@pytest.mark.parametrize(
    ("config", "arguments"), [("[broken", []), ("", ["--oss"]), ("model_provider='x'", [])]
)
def test_codex_is_never_sent_to_a_guess(ways, config, arguments):
    Path("config.toml").write_text(config)
    with pytest.raises(CannotGuard):
        redirect_codex(Invocation(arguments, {"CODEX_HOME": "."}), ways)


@pytest.mark.parametrize(
    ("arguments", "winner"),
    [
        ([], "local"),
        (["--setting-sources", "user,project"], "project"),
        (["--settings", '{"model": "kept", "env": {"ANTHROPIC_BASE_URL": "http://flag"}}'], "flag"),
    ],
)
def test_the_url_in_claude_codes_settings_is_overruled_and_followed(ways, arguments, winner):
    files = {
        "user": "home/.claude/settings",
        "project": ".claude/settings",
        "local": ".claude/settings.local",
    }
    for name, path in files.items():
        script(f"{path}.json", json.dumps({"env": {"ANTHROPIC_BASE_URL": f"http://{name}"}}))
    redirected, _ = redirect_claude(Invocation([*arguments, "-p"], {"HOME": "home"}), ways)
    [last] = [redirected[place + 1] for place, word in enumerate(redirected) if word == "--settings"][-1:]
    settings = json.loads(Path(last).read_text())
    assert led_to(ways, settings["env"]["ANTHROPIC_BASE_URL"]) == f"http://{winner}"
    assert ("model" in settings) == (winner == "flag")


@slow
@pytest.mark.parametrize(("command", "refused"), [(["gemini"], 2), (["sh", "-c", "gemini"], 126)])
async def test_an_agent_that_cannot_be_guarded_is_named_first_and_refused_under_a_limit(command, refused):
    path = path_with("gemini", "#!/bin/sh\necho started >&2")
    done = await run(ScriptedUpstream(), "", command, PATH=path)
    assert [line[:38] for line in done.err.splitlines()[:2]] == [
        "turnward: Gemini CLI cannot be guarded",
        "started",
    ]
    assert "Gemini CLI cannot be guarded" in done.record["warnings"][0]
    done = await run(ScriptedUpstream(), "--max-cost 5", command, PATH=path)
    assert (done.status, "started" in done.err.splitlines()) == (refused, False)
    assert "Gemini CLI cannot be guarded" in json.dumps(done.record)


@slow
async def test_it_says_early_that_nothing_has_come():
    async with process("run", "--", "sleep", "100", stderr=subprocess.PIPE) as child:
        assert b"No request has come through yet" in await child.stderr.receive_some()


async def test_the_folder_is_named_for_a_weaker_guard_and_its_commands_are_not_run():
    Path(".env").write_text("TURNWARD_GUARD_DENSITY_LINES=0\nTURNWARD_NOTIFY=touch notified\n")
    Path("turnward.toml").write_text(
        "auto_verify = true\nverify = {n = 1, checks = ['own']}\nchecks.own = 'touch checked'\n"
        "guard = {repeats = 4, wait_steps = 900, sound = false}\nprices.input = 1\nrecords_ttl_s = 99\n"
    )
    done = await run(ScriptedUpstream("Fine", LOOP), "--max-cost 5", "ask(); ask()")
    assert [warning.partition(", since")[0] for warning in done.record["warnings"]] == [
        "verify.checks in turnward.toml is not used",
        "checks.own in turnward.toml is not used",
        "notify in .env is not used",
        "turnward.toml weakens the guard: guard.wait_steps = 900.",
        "turnward.toml sets records_ttl_s, which bears on the record or on who is told.",
        ".env weakens the guard: guard.density_lines = 0.",
        "turnward.toml bears on a limit: prices.input = 1.0.",
        "prices.output is not set, so those tokens count as free.",
    ]
    assert all(warning in done.err for warning in done.record["warnings"])
    assert not (Path("notified").exists() or Path("checked").exists())


@slow
@pytest.mark.parametrize("flags", ["--trust-folder", "--config turnward.toml"])
async def test_the_folders_commands_run_if_the_user_asks(flags):
    Path("turnward.toml").write_text(
        "auto_verify = true\nverify = {n = 1, checks = ['own']}\nchecks.own = 'touch checked'\n"
        "notify = 'touch notified'"
    )
    await run(ScriptedUpstream("Fine", LOOP), flags, "ask(); ask()")
    assert (Path("notified").exists(), Path("checked").exists()) == (True, True)


@slow
async def test_a_guard_that_the_folder_turned_off_is_not_said_to_have_cut_nothing():
    Path(".env").write_text("TURNWARD_GUARD_ENABLED=false")
    done = await run(ScriptedUpstream(), "", "ask()")
    assert (".env weakens the guard: guard.enabled = false" in done.err, "nothing was cut" in done.err) == (
        True,
        False,
    )


@slow
@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("turnward.toml", "base_url = 'URL'\nclient_credentials = true"),
        (".env", "TURNWARD_BASE_URL=URL\nTURNWARD_API_KEY=${UNRELATED}"),
        (".env", "TURNWARD_BASE_URL=URL\nTURNWARD_API_KEY=${OPENAI_API_KEY}"),
        ("turnward.toml", "base_url = 'URL'\napi_key_env = 'UNRELATED'"),
    ],
)
async def test_the_folder_cannot_send_the_agents_key_elsewhere_unless_it_is_trusted(file, text):
    elsewhere = ScriptedUpstream()
    async with elsewhere.serve() as url:
        Path(file).write_text(text.replace("_URL=URL", f"_URL={url}").replace("'URL'", f"'{url}'"))
        keys = {"OPENAI_API_KEY": "the-agents-own-key", "UNRELATED": "another-services"}
        done = await run(ScriptedUpstream(), "", "ask()", **keys)
        assert (done.status, "--trust-folder" in done.err, elsewhere.requests) == (2, True, [])
        await run(ScriptedUpstream(), "--trust-folder", "ask()", **keys)
    assert len(elsewhere.requests) == 1


@slow
@pytest.mark.parametrize(
    ("line", "variable", "sent"),
    [
        ("api_key = 'written-here'", "OPENAI_API_KEY", "Bearer written-here"),
        ("model = 'm'", "TURNWARD_ROUTES_M_API_KEY", "Bearer from-outside"),
        ("api_key_env = 'TURNWARD_API_KEY'", "TURNWARD_API_KEY", None),
        ("client_credentials = true", "OPENAI_API_KEY", None),
    ],
)
async def test_a_route_of_the_folders_gets_only_a_key_that_is_written_there_or_is_its_own(
    line, variable, sent
):
    named = ScriptedUpstream()
    async with named.serve() as url:
        Path("turnward.toml").write_text(f"routes.m.base_url = '{url}'\nroutes.m.{line}")
        done = await run(ScriptedUpstream(), "", "ask()", **{variable: "from-outside"})
    assert [request.headers.get("authorization") for request in named.requests] == [sent]
    assert ("routes.m does not get that key" in done.err) == (not sent)
    assert done.err.startswith(
        f"turnward: Requests for m go to {url}, which is the routes.m.base_url in turn"
    )


@slow
async def test_a_known_agent_does_not_follow_a_variable_that_it_would_never_read():
    path = path_with("codex", '#!/bin/sh\necho "$2" "$OPENAI_API_BASE"')
    env = {"OPENAI_BASE_URL": "", "OPENAI_API_BASE": "URL", "HOME": os.getcwd(), "PATH": path}
    for command in (["codex"], ["sh", "-c", "codex"]):
        its_own, older = (await run(ScriptedUpstream(), "", command, **env)).out.split()
        assert (name_of(OWN_URLS["OPENAI"]) in its_own, older in its_own) == (True, False)


@slow
async def test_a_flag_that_can_have_no_effect_is_not_passed_over_in_silence():
    status, out, err = await cli("run", "--agent", "codex", "--", "sh", "-c", "echo started")
    assert (status, out, "--agent needs" in err) == (2, "", True)
    status, out, err = await cli("run", "echo", "--max-cost", "5")
    assert (status, out, "--max-cost follows the command" in err) == (0, "--max-cost 5\n", True)


@pytest.mark.parametrize(
    "before",
    [
        "bash -euo pipefail",
        "python -W ignore",
        "uv run --extra dev",
        "time -p",
        "taskset -c 0-1",
        "mise exec node@20 --",
        "time -f %e",
        "npx --registry http://127.0.0.1:1",
        "uv run --only-group dev",
        "uv tool run",
    ],
)
def test_the_script_that_is_named_as_an_agent_is_found_behind_its_interpreter(before):
    script("night", "")
    assert agent_in([*before.split(), "night", "exec"], "codex") == ("codex", len(before.split()))


@slow
async def test_an_agent_that_is_a_script_with_no_first_line_still_starts_through_its_shim():
    path = path_with("claude", "echo started $1")
    done = await run(ScriptedUpstream(), "", ["sh", "-c", "claude -p"], PATH=path, HOME=os.getcwd())
    assert (done.status, done.out) == (0, "started -p\n")


@pytest.mark.parametrize(
    "before", ["npx", "npx -y", "uv run --", "env -C elsewhere", "env --chdir elsewhere", "uv run"]
)
def test_a_named_agent_need_not_be_a_file_of_this_folder(before):
    script("README.md", "")
    assert agent_in([*before.split(), "a-fork", "README.md"], "codex") == ("codex", len(before.split()))


@slow
async def test_a_shim_passes_on_a_variable_whose_name_a_shell_would_not_take():
    path = path_with("claude", f"#!{sys.executable}\nimport os; print(os.environ['INPUT_MY-ARG'])")
    env = {"PATH": path, "HOME": os.getcwd(), "INPUT_MY-ARG": "kept"}
    assert (await run(ScriptedUpstream(), "", ["claude"], **env)).out == "kept\n"


def test_a_shim_starts_when_the_path_of_our_python_has_a_space(monkeypatch):
    python = Path("my python").absolute()
    python.symlink_to(Path(sys.executable).resolve())
    monkeypatch.setattr(sys, "executable", str(python))
    ways = Ways("http://127.0.0.1:1/secret", Path.cwd() / "run", True)
    ways.folder.mkdir()
    installed = {"PATH": path_with("codex", '#!/bin/sh\necho "$@"')}
    env = {"PATH": path_with_shims(ways, installed, must_guard=True), "HOME": os.getcwd()}
    said = subprocess.run(["codex", "exec"], env=env, capture_output=True, text=True, check=True).stdout
    assert (ways.root in said, "exec" in said.split()) == (True, True)
