"""Builds agents' histories as chat messages."""

import json


def step(name, arguments, result, talk=None, id="c"):
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [
        {"role": "assistant", "content": talk, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": id, "content": result},
    ]


def say(role, text):
    return [{"role": role, "content": text}]


def history(steps, count, request="Fix the build."):
    return say("user", request) + [message for i in range(count) for message in steps(i)]
