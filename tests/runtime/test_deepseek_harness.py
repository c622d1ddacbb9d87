"""The patch in docs/integrations.md, in the real DeepSeek Harness."""

from importlib.util import find_spec
from pathlib import Path

import pytest
import trio

from tests.support import LOOP, TURNWARD, examples, gateway
from turnward.testing import Reply, ScriptedUpstream

pytestmark = [
    pytest.mark.skipif(not find_spec("deepseek_harness"), reason="on request: see docs/integrations.md"),
    pytest.mark.filterwarnings("ignore:unclosed file:ResourceWarning"),  # The SDK's own pipes.
]
OFFLINE = ("session-log-deepseek", "plugin-package-inventory-deepseek", "persistent-bash")


async def ask_harness(upstream, **settings):
    import deepseek_harness as sdk

    async with gateway(upstream, token="t0ken", **settings) as door:
        [patch] = examples("docs/integrations.md", "yaml")
        patch = patch.replace("http://127.0.0.1:8765", door.url).replace(
            "command: turnward", f"command: {TURNWARD}"
        )
        Path("patch.yml").write_text(patch + "".join(f"- id: {row}\n  disabled: true\n" for row in OFFLINE))
        Path(".env").write_text(f"TURNWARD_BASE_URL={door.node.settings.base_url}\nTURNWARD_MODEL=m\n")

        def run():
            with sdk.DeepSeekHarness(
                dsh_home="dsh-home",
                profile="sdk-minimal",
                patches=("patch.yml",),
                provider="turnward",
                model="deepseek-flash",
                base_url=door.url,
                env={"DSH_TELEMETRY_DISABLED": "1", "TURNWARD_TOKEN": "t0ken"},
                request_timeout_seconds=60,
            ) as harness:
                return harness.run("Which planet is closest to the Sun?")

        return await trio.to_thread.run_sync(run)


def judge(text):
    return 0.9 if text == "Mercury" else 0.1


@pytest.mark.parametrize("server", ["chat", "messages", "responses"])
async def test_with_only_its_base_url_it_is_told_of_a_loop(server):
    import deepseek_harness as sdk

    Path("patch.yml").write_text("".join(f"- id: {row}\n  disabled: true\n" for row in OFFLINE))
    async with gateway(upstream := ScriptedUpstream(LOOP), api=server) as door:

        def run():
            env = {"DSH_TELEMETRY_DISABLED": "1", "DEEPSEEK_API_KEY": "k"}
            with sdk.DeepSeekHarness(
                dsh_home="dsh-home", profile="sdk-minimal", patches=("patch.yml",), base_url=door.url, env=env
            ) as harness:
                return harness.run("Why?")

        result = await trio.to_thread.run_sync(run)
    assert (result.finish_reason, "turnward cut" in result.final_response, len(upstream.requests)) == (
        "completed",
        True,
        1,
    )


async def test_a_loop_is_cut():
    upstream = ScriptedUpstream(LOOP)
    result = await ask_harness(upstream)
    assert (result.finish_reason, result.final_response.count("check the file")) == ("max-tokens", 5)
    assert (len(upstream.requests), upstream.open) == (1, 0)


async def test_auto_verify_replaces_an_answer():
    result = await ask_harness(ScriptedUpstream("Venus", "Mercury", "Mars", judge=judge), auto_verify=True)
    assert (result.finish_reason, result.final_response) == ("completed", "Mercury")


async def test_a_verifier_tool_is_called():
    def call(request):
        [name] = [
            t["function"]["name"] for t in request.body["tools"] if "verifier_select" in t["function"]["name"]
        ]
        return Reply(tool_calls=[(name, {"problem": "Closest?", "candidates": ["Venus", "Mercury"]})])

    upstream = ScriptedUpstream(call, lambda request: request.body["messages"][-1]["content"], judge=judge)
    assert '"best":"Mercury"' in (await ask_harness(upstream)).final_response
