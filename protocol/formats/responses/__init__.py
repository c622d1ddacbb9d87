"""The format of OpenAI's Responses."""

from turnward.protocol.formats.base import Format
from turnward.protocol.formats.failures import openai_error
from turnward.protocol.formats.responses import request
from turnward.protocol.formats.responses.reader import ResponsesReader
from turnward.protocol.formats.responses.writer import ResponsesWriter

FORMAT = Format(
    path="/responses",
    history="input",
    admit=request.admit,
    entries=request.entries,
    parse=request.parse,
    structured=request.structured,
    restored=request.restored,
    render=request.render,
    headers=request.headers,
    reader=ResponsesReader,
    writer=ResponsesWriter,
    error=openai_error,
    writer_needs=b"additional_tools",
    text_part="input_text",
)
