"""Tells a check that could not be run from one that a candidate failed, by what it printed. Pure.

A check may run the candidate, which may itself name a program that is not there. So the question is whose
name was not found.
"""

import re

from turnward.protocol.settings import CheckSettings

SHELLS_NAME = "turnward-check"
"""The check's own shell begins its complaints with this."""
_NOT_RUN = (126, 127)
_OF_THE_COMMAND = re.compile(
    rf"^{SHELLS_NAME}: (?:-c: )?(?:line )?\d+: (?:[Ss]yntax error|unexpected EOF|.*too long).*"
    r"|^KeyError: 'ROW(?:_FILE)?'",
    re.MULTILINE,
)
_MISSING = re.compile(
    r"""^.*?(?:
        (?<![^\s:]) (?P<program>[^\s:]+):\ (?:(?:command\ )?not\ found|Permission\ denied)
      | env:\ ['‘]?(?P<interpreter>[^\s'’:]+)['’]?:\ No\ such\ file
      | (?:can't\ open\ file|Cannot\ find\ module|No\ rule\ to\ make\ target)\ '(?P<script>[^']+)'
      | \b\d:\ (?:cannot|Can't)\ open\ (?P<file>[^\s:]+)
      | can't\ cd\ to\ (?P<folder>\S+)
      | python[\d.]*:\ No\ module\ named\ (?P<module>[\w.]+)
      | (?:file\ or\ directory\ not\ found|unrecognized\ arguments):\ (?P<argument>\S+)
      | Missing\ script:\ "(?P<task>[^"]+)"
    ).*""",
    re.MULTILINE | re.VERBOSE,
)
_NO_TESTS = re.compile(r"^\W*(no tests ran)", re.MULTILINE)
_BUILDS = re.compile(r"(?<![\w./-])(?:gcc|g\+\+|cc|clang\S*|rustc|cargo|go build|make|cmake|ghc)(?![\w.-])")
_A_SHELL_READS_ITS_INPUT = re.compile(
    r"(?:^|[;&|]) *(?:\S*/)?(?:ba|da|z)?sh(?: +-\w*)* *(?:$|[;&|])|\beval\b"
)


def files_written_by(check: CheckSettings) -> set[str]:
    """Their last names, as far as the command shows them."""
    paths = re.findall(r"""(?:>|\s-o\s|\btee\s)\s*["']?([^\s"';&|<>)]+)""", check.command)
    return {_last_name(path) for path in [*paths, *filter(None, [check.file])]}


def why_it_could_not_run(check: CheckSettings, candidate: str, status: int, printed: str) -> str | None:
    """None if the command ran, so that its status is of the candidate."""
    command = check.command
    written = files_written_by(check)
    # A pipe has the status of its last program, so `pytset | tail` would pass everything.
    if status == 0 and ("||" in command or not ("|" in command or SHELLS_NAME in printed)):
        return None
    if found := _OF_THE_COMMAND.search(printed):
        return _as_a_sentence(found[0])
    for found in _MISSING.finditer(printed):
        path = found[found.lastgroup or 0]
        if _last_name(path) in written or ("/" in path and _BUILDS.search(command)):
            return None  # It is the candidate, or was to be made from it.
        if _names(command, path):
            return _as_a_sentence(found[0])
        if _names(candidate, path):
            return None
    if (found := _NO_TESTS.search(printed)) and not any("test" in name for name in written):
        return _as_a_sentence(found[1])
    if status in _NOT_RUN and not _runs_the_candidate_in_a_shell(command, written):
        return _as_a_sentence(printed.strip().rpartition("\n")[2] or f"its exit status was {status}")
    return None


def _runs_the_candidate_in_a_shell(command: str, written: set[str]) -> bool:
    run = re.findall(r"""(?:sh +(?:-\w+ +)*|\./)([^\s"';&|<>)]+)""", command)
    return bool(_A_SHELL_READS_ITS_INPUT.search(command) or written.intersection(map(_last_name, run)))


def _last_name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def _names(text: str, path: str) -> bool:
    return bool(re.search(rf"(?<![\w.-]){re.escape(_last_name(path) or path)}(?![\w.-])", text))


def _as_a_sentence(line: str) -> str:
    return re.sub(rf"^{SHELLS_NAME}: (?:(?:line )?\d+: )?", "", line).rstrip(". ") + "."
