"""The built-in tools, the `deep_verifier` prompt and the rubrics, for any MCP client."""

import uuid
from functools import partial
from importlib.metadata import version
from itertools import count
from typing import Any

import msgspec
import trio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from turnward.actors.kernel.tasks import background
from turnward.criteria import library
from turnward.protocol.codec import drop_none, validated, without
from turnward.protocol.commands import Invoke
from turnward.protocol.errors import TurnwardError
from turnward.protocol.message import Opaque
from turnward.protocol.options import TO_MCP, offered
from turnward.protocol.presets import preset_named
from turnward.protocol.results import Usage
from turnward.protocol.settings import Limits
from turnward.protocol.tenancy import SessionKey, TurnKey
from turnward.runtime.agent.builtins import BUILTINS, spec_of
from turnward.runtime.agent.functions import as_text, error_text, schema_of
from turnward.runtime.core.services import Turns
from turnward.runtime.doors.python.api import required
from turnward.runtime.doors.python.embedded import owned
from turnward.runtime.flows.live import Caller

PROGRESS_SECONDS = 1.0
_OPTIONS = offered(Invoke, TO_MCP)
"""Each call is a turn of its own, so it takes a turn's options too."""
_RUBRICS = "turnward://criteria/"
_PROMPT = types.Prompt(name="deep_verifier", description="Distrust a first answer, and verify what matters.")
McpContext = ServerRequestContext[Any]


class _Tools:
    """The built-in tools over MCP. Each call is a turn of its own."""

    def __init__(self, turns: Turns, limits: Limits) -> None:
        self._turns = turns
        self._limits = limits
        self._session = f"mcp-{uuid.uuid4().hex[:8]}"

    async def list(self, context: McpContext, params: object) -> types.ListToolsResult:
        tools = [
            types.Tool(
                name=name,
                description=tool.description,
                input_schema=_schema(spec_of(name).parameters),
                output_schema=schema_of(tool.result),
                annotations=types.ToolAnnotations(read_only_hint=True),
            )
            for name, tool in BUILTINS.items()
        ]
        return types.ListToolsResult(tools=tools)

    async def call(self, context: McpContext, params: types.CallToolRequestParams) -> types.CallToolResult:
        """The SDK cancels this when the client does, and leaving `owned` stops the turn."""
        if params.name not in BUILTINS:
            raise MCPError(types.INVALID_PARAMS, f"There is no such tool. There are: {', '.join(BUILTINS)}.")
        try:
            command = self._command(params.name, params.arguments or {})
            async with owned(self._turns, command, self._session, Caller()) as turn, background() as nursery:
                live = self._turns.live[TurnKey(SessionKey(None, self._session), command.turn)]
                nursery.start_soon(_report_progress, context, live.turn.meter.usage)
                ended = await turn.result()
            text = required(ended, ended.text or None)
        except TurnwardError as error:
            return types.CallToolResult(content=[types.TextContent(text=error_text(error))], is_error=True)
        content = types.TextContent(text=text)
        return types.CallToolResult(content=[content], structured_content=msgspec.json.decode(text))

    def _command(self, tool: str, given: Opaque) -> Invoke:
        arguments = as_text(without(given, *_OPTIONS))
        if len(arguments) > (most := self._limits.message_bytes):
            raise TurnwardError("too_large", f"The arguments are over limits.message_bytes ({most}).")
        options = drop_none(**{name: given.get(name) for name in _OPTIONS})
        return validated(
            {"turn": uuid.uuid4().hex[:12], "tool": tool, "arguments": arguments, **options}, Invoke
        )


def _schema(arguments: Opaque) -> Opaque:
    options = schema_of(Invoke)["properties"]
    return arguments | {"properties": arguments["properties"] | {name: options[name] for name in _OPTIONS}}


async def _report_progress(context: McpContext, usage: Usage) -> None:
    """Report by the clock, not by event: a client may take a silent tool for a dead one."""
    for tick in count(1):
        message = f"{usage.generator.calls} answers written, {usage.verifier.calls} judgements made"
        await context.session.report_progress(tick, None, message)
        await trio.sleep(PROGRESS_SECONDS)


async def _list_prompts(context: McpContext, params: object) -> types.ListPromptsResult:
    return types.ListPromptsResult(prompts=[_PROMPT])


async def _get_prompt(
    turns: Turns, context: McpContext, params: types.GetPromptRequestParams
) -> types.GetPromptResult:
    if params.name != _PROMPT.name:
        raise MCPError(types.INVALID_PARAMS, f"The only prompt is {_PROMPT.name}.")
    text = preset_named(_PROMPT.name, turns.settings()).system or ""
    message = types.PromptMessage(role="user", content=types.TextContent(text=text))
    return types.GetPromptResult(description=_PROMPT.description, messages=[message])


async def _list_resources(context: McpContext, params: object) -> types.ListResourcesResult:
    found = [types.Resource(uri=_RUBRICS + n, name=n, mime_type="text/markdown") for n in library.shipped()]
    return types.ListResourcesResult(resources=found)


async def _read_resource(
    context: McpContext, params: types.ReadResourceRequestParams
) -> types.ReadResourceResult:
    try:
        text = library.source(params.uri.removeprefix(_RUBRICS), paths=False)
    except TurnwardError as error:
        raise MCPError(types.INVALID_PARAMS, str(error)) from None
    rubric = types.TextResourceContents(uri=params.uri, text=text, mime_type="text/markdown")
    return types.ReadResourceResult(contents=[rubric])


def server_of(turns: Turns) -> Server[Any]:
    tools = _Tools(turns, turns.settings().limits)
    return Server(
        "turnward",
        version=version("turnward"),
        on_list_tools=tools.list,
        on_call_tool=tools.call,
        on_list_prompts=_list_prompts,
        on_get_prompt=partial(_get_prompt, turns),
        on_list_resources=_list_resources,
        on_read_resource=_read_resource,
    )


async def serve_stdio(turns: Turns) -> None:
    """Until the client closes our standard input."""
    server = server_of(turns)
    async with stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())
