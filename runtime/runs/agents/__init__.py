"""The agents that a base URL in the environment is not enough for, and how to find one in a command."""

import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from turnward.runtime.runs.agents import claude_code, codex
from turnward.runtime.runs.agents.base import Invocation, Redirected
from turnward.runtime.runs.ways import CannotGuard, Ways


class KnownAgent(NamedTuple):
    """An agent, by the name of its program."""

    title: str
    package: str
    redirect: Callable[[Invocation, Ways], Redirected]
    """It may raise CannotGuard or OSError."""


def _speaks_another_format(invocation: Invocation, ways: Ways) -> Redirected:
    raise CannotGuard("it speaks Gemini's own API, which turnward does not serve")


AGENTS = {
    "claude": KnownAgent("Claude Code", "@anthropic-ai/claude-code", claude_code.redirect),
    "codex": KnownAgent("Codex", "@openai/codex", codex.redirect),
    "gemini": KnownAgent("Gemini CLI", "@google/gemini-cli", _speaks_another_format),
}
PROJECT_FILES = (
    ".claude/[!.]*.*",
    *(f".claude/{folder}/**/*" for folder in ("hooks", "scripts", "agents", "commands", "skills", "rules")),
    "CLAUDE.local.md",
    ".codex/config.toml",
)
"""They say what an agent may do and where its requests go, so an attempt gets them even if ignored."""
_WRAPPERS = re.compile(
    r"timeout|gtimeout|env|nice|ionice|nohup|setsid|stdbuf|time|taskset|chrt|caffeinate|unbuffer|sudo|doas"
    r"|npx|bunx|pnpx|npm|pnpm|yarn|bun|node|mise|uv"
)
"""Programs that run the rest of their arguments."""
_HAVE_THEIR_OWN_PATH = ("npx", "bunx", "pnpx", "uv")
_FOR_A_WRAPPER = re.compile(r"run|exec|dlx|x|tool|-.*|\w+=.*|[\d.,]+[smhd]?", re.DOTALL)
_TAKES_A_WORD = {
    "timeout": ("-s", "--signal"),
    "gtimeout": ("-s", "--signal"),
    "env": ("-u", "--unset", "-C", "--chdir"),
    "sudo": ("-u", "--user", "-g", "--group"),
    "doas": ("-u",),
    "stdbuf": ("-i", "-o", "-e"),
    "npx": ("-p", "--package"),
    "bunx": ("-p", "--package"),
    "npm": ("--package", "--prefix", "-w", "--workspace"),
    "pnpm": ("--package", "-C", "--dir", "-F", "--filter"),
    "yarn": ("-p", "--package", "--cwd"),
    "uv": ("--with", "--extra", "--group", "--project", "--package", "--directory", "-p", "--python"),
}
"""By wrapper, the options whose value is no number."""
_MAY_TAKE_A_WORD = re.compile(r"(?!(-y|--yes|--)\Z)-[^=]+")
_INTERPRETERS = re.compile(r"(ba|da|z|k)?sh|python[\d.]*|ruby|perl")
_GIVES_CODE = re.compile(r"-[a-z]*c[a-z]*|-m")


class Sighting(NamedTuple):
    """A known agent in a command."""

    name: str
    place: int
    """Of its program among the command's words."""


def agent_in(command: Sequence[str], named: str | None = None) -> Sighting | None:
    """The agent that the command runs, itself or by way of wrappers.

    With a name, the first program or script that is no wrapper is taken for that agent.
    """
    wrapper = ""
    for place, word in enumerate(command):
        program = Path(word).name
        if place and command[place - 1] in _TAKES_A_WORD.get(wrapper, ()):
            continue
        if _INTERPRETERS.fullmatch(wrapper) and _GIVES_CODE.fullmatch(word):
            return None  # It has no arguments that we could add to.
        if name := _agent_called(word):
            return Sighting(named or name, place)
        if place and _FOR_A_WRAPPER.fullmatch(word):
            continue
        if _WRAPPERS.fullmatch(program) or (named and _INTERPRETERS.fullmatch(program)):
            wrapper = program
        elif not named:
            return None
        elif _may_be_a_program(word, wrapper, command[:place]):
            return Sighting(named, place)
    return None


def _may_be_a_program(word: str, wrapper: str, before: Sequence[str]) -> bool:
    """Otherwise it is the value of an option that we do not know."""
    changes_folder = wrapper == "env" and ("-C" in before or "--chdir" in before)
    is_found_elsewhere = changes_folder or wrapper in _HAVE_THEIR_OWN_PATH
    if is_found_elsewhere and not _MAY_TAKE_A_WORD.fullmatch(before[-1]):
        return True
    return os.path.isfile(word) or bool(shutil.which(word))


def _agent_called(word: str) -> str | None:
    if "=" in word:
        return None
    for name, agent in AGENTS.items():
        is_its_package = re.fullmatch(rf"{agent.package}(@.+)?", word)
        if is_its_package or re.fullmatch(rf"{name}(\.(?:[cm]?js|exe))?", Path(word).name):
            return name
    return None
