"""A tiny agent for docs/tutorial.md: `python agent.py TASK`.

It knows nothing of turnward. Like most agents, it finds its model's server in OPENAI_BASE_URL.
"""

import json
import os
import sys

import httpx


def build() -> str:
    return "error: libfoo not found"


def read_page(number: int) -> str:
    return f"This is page {number} of 9,000."


TOOLS = {"build": build, "read_page": read_page}
PARAMETERS = {"build": {}, "read_page": {"number": {"type": "integer"}}}


def ask_the_model(messages: list[dict]) -> dict:
    tools = [
        {
            "type": "function",
            "function": {"name": name, "parameters": {"type": "object", "properties": taken}},
        }
        for name, taken in PARAMETERS.items()
    ]
    response = httpx.post(
        f"{os.environ['OPENAI_BASE_URL']}/chat/completions",
        json={"model": "pretend", "messages": messages, "tools": tools},
        timeout=600,
        trust_env=False,
    )
    if response.is_error:
        sys.exit(f"agent: {response.text}")
    return response.json()["choices"][0]["message"]


def main(task: str) -> None:
    messages = [{"role": "user", "content": task}]
    while (reply := ask_the_model(messages)).get("tool_calls"):
        messages.append(reply)
        for call in reply["tool_calls"]:
            name = call["function"]["name"]
            result = TOOLS[name](**json.loads(call["function"]["arguments"]))
            print(f"agent: {name} -> {result}", flush=True)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    print(f"agent: {reply['content']}")


if __name__ == "__main__":
    main(sys.argv[1])
