"""Real clients, with their defaults, over each format of server."""

import asyncio
import json

import pytest
import trio

from tests.support import ASK, LOOP, gateway
from turnward.testing import Reply, ScriptedUpstream

pytestmark = pytest.mark.service


def look(at: str) -> str:
    """Look at something."""
    return f"a blue {at}"


SCHEMA = {"type": "object", "properties": {"at": {"type": "string"}}}


def with_anthropic(url):
    import anthropic

    messages = list(ASK)
    with anthropic.Anthropic(base_url=url, api_key="k") as client:
        while True:
            with client.messages.stream(
                model="m", max_tokens=999, messages=messages, tools=[{"name": "look", "input_schema": SCHEMA}]
            ) as stream:
                reply = stream.get_final_message()
            if reply.stop_reason != "tool_use":
                return reply.content[-1].text
            call = reply.content[-1]
            result = {"type": "tool_result", "tool_use_id": call.id, "content": look(**call.input)}
            messages += [
                {"role": "assistant", "content": reply.content},
                {"role": "user", "content": [result]},
            ]


def with_openai(url):
    import openai

    items = list(ASK)
    with openai.OpenAI(base_url=f"{url}/v1", api_key="k") as client:
        while True:
            with client.responses.stream(
                model="m", input=items, tools=[{"type": "function", "name": "look", "parameters": SCHEMA}]
            ) as stream:
                reply = stream.get_final_response()
            if (call := reply.output[-1]).type != "function_call":
                return reply.output_text
            items += [
                *reply.output,
                {
                    "type": "function_call_output",
                    "call_id": call.call_id,
                    "output": look(**json.loads(call.arguments)),
                },
            ]


def with_openai_agents(url):
    import agents
    import openai

    async def main():
        agents.set_tracing_disabled(True)
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="k") as client:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
            agent = agents.Agent("a", tools=[agents.function_tool(look)])
            return (await agents.Runner.run(agent, "Why?", run_config=config)).final_output

    return asyncio.run(main())


def with_pydantic_ai(model):
    def run(url):
        import pydantic_ai

        async def main():
            async with pydantic_ai.Agent(model, tools=[look]) as agent:
                return (await agent.run("Why?")).output

        return asyncio.run(main())

    return run


CLIENTS = {
    "anthropic": with_anthropic,
    "openai": with_openai,
    "openai-agents": with_openai_agents,
    "pydantic-ai responses": with_pydantic_ai("openai:gpt-5.5"),
    "pydantic-ai messages": with_pydantic_ai("anthropic:claude-sonnet-5-6"),
}


@pytest.mark.parametrize("server", ["chat", "messages", "responses"])
@pytest.mark.parametrize("client", CLIENTS)
async def test_a_tool_round_and_a_loop_in_text_and_in_reasoning(client, server, monkeypatch):
    call = Reply("Looking.", reasoning="hm", tool_calls=[("look", {"at": "sky"})])
    upstream = ScriptedUpstream(
        call, lambda request: request.messages[-1].text, LOOP, Reply(reasoning="Wait, again. " * 40)
    )
    async with gateway(upstream, api=server) as door:
        for vendor, path in [("OPENAI", "/v1"), ("ANTHROPIC", "")]:
            monkeypatch.setenv(f"{vendor}_BASE_URL", door.url + path)
            monkeypatch.setenv(f"{vendor}_API_KEY", "k")
        answer, *cuts = [await trio.to_thread.run_sync(CLIENTS[client], door.url) for _ in range(3)]
    assert (answer, len(upstream.requests), upstream.open) == ("a blue sky", 4, 0)
    assert [("turnward" in cut.splitlines()[-1], "reasoning" in cut) for cut in cuts] == [
        (True, False),
        (True, True),
    ]
