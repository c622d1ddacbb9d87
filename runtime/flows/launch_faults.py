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
      | (?:can't\ open\ file|Cannot\ find\ module|cp:\ cannot\ stat)\ '(?P<script>[^']+)'
      | \b\d:\ (?:cannot|Can't)\ open\ (?P<file>[^\s:]+)
      | error:\ (?P<source>[^\s:]+):\ No\ such\ file
      | can't\ cd\ to\ (?P<folder>\S+)
      | python[\d.]*:\ No\ module\ named\ (?P<module>[\w.]+)
      | file\ or\ directory\ not\ found:\ (?P<tests>\S+)
      | unrecognized\ arguments:\ (?P<option>\S+)
      | (?:Missing\ script:|No\ rule\ to\ make\ target)\ ["'](?P<task>[^"']+)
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
    paths = re.findall(r"""(?:>|\s-o\s|\btee\s|\b(?:cp|mv) +\S+\s)\s*["']?([^\s"';&|<>)]+)""", check.command)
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
        if _is_the_candidates_doing(found.lastgroup, path, command, written):
            return None
        if _names(command, path):
            return _as_a_sentence(found[0])
        if _names(candidate, path):
            return None
    holds_the_tests = any("test" in name for name in written) or _is_given_one_of(written, "pytest", command)
    if (found := _NO_TESTS.search(printed)) and not holds_the_tests:
        return _as_a_sentence(found[1])
    if status in _NOT_RUN and not _runs_the_candidate_in_a_shell(command, written):
        return _as_a_sentence(printed.strip().rpartition("\n")[2] or f"its exit status was {status}")
    return None


def _is_the_candidates_doing(what: str | None, path: str, command: str, written: set[str]) -> bool:
    """What is missing is the candidate itself, or something that it was to make or to offer."""
    if _last_name(path) in written and not re.search(rf"\bcp +{re.escape(path)} ", command):
        return True
    if what == "program":
        return "/" in path and not path.endswith((".sh", ".py")) and bool(_BUILDS.search(command))
    if what == "file":  # An earlier step may have run the candidate, to write it.
        return bool(re.search(r"out|result|actual", path) and re.search(r"[;&|].*<", command))
    if what == "option":
        return _is_given_one_of(written, path, command) and "pytest" not in command
    return what == "task" and bool({"Makefile", "makefile", "package.json"} & written)


def _is_given_one_of(files: set[str], word: str, command: str) -> bool:
    """Whether the step of the command that has this word also names one of the files."""
    return any(word in step and _names(step, name) for step in re.split(r"[;&|]", command) for name in files)


def _runs_the_candidate_in_a_shell(command: str, written: set[str]) -> bool:
    run = re.findall(r"""(?:sh +(?:-\w+ +)*|\./)([^\s"';&|<>)]+)""", command)
    return bool(_A_SHELL_READS_ITS_INPUT.search(command) or written.intersection(map(_last_name, run)))


def _last_name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def _names(text: str, path: str) -> bool:
    return bool(re.search(rf"(?<![\w.-]){re.escape(_last_name(path) or path)}(?![\w.-])", text))


def _as_a_sentence(line: str) -> str:
    return re.sub(rf"^{SHELLS_NAME}: (?:(?:line )?\d+: )?", "", line).rstrip(". ") + "."


def cannot_fail(command: str) -> str | None:
    """The program at the end of a pipe, if it has a status of 0 whatever came before it."""
    command = command.strip("; \n")
    command = command.removesuffix(")") if command.startswith("(") else command
    found = re.search(r"(?<!\|)\| *(tail|head|tee|cat)\b(?:[^|;&)`\n]|>&)*\Z", command)
    return found[1] if found and "pipefail" not in command else None
