"""Tells a check that could not be run from one that a candidate failed, by what it printed. Pure.

A check may run the candidate, which may itself name a program that is not there. So the question is whose
name was not found.
"""

import re

SHELLS_NAME = "turnward-check"
"""The check's own shell begins its complaints with this."""
_NOT_RUN = (126, 127)
_OF_THE_SHELL = re.compile(
    rf"^{SHELLS_NAME}: (?:-c: )?(?:(?:line )?\d+: )(?:[Ss]yntax error|unexpected EOF|.*too long).*", re.M
)
_WANTS_THE_ROW = re.compile(r"^KeyError: 'ROW(?:_FILE)?'", re.MULTILINE)
_MISSING = re.compile(
    r"""^.*?(?:
        (?P<program>[^\s:]+):\ (?:(?:command\ )?not\ found|Permission\ denied)
      | env:\ ['‘]?(?P<interpreter>[^\s'’:]+)['’]?:\ No\ such\ file
      | can't\ open\ file\ '(?P<script>[^']+)'
      | \b0:\ (?:cannot|Can't)\ open\ (?P<shell_script>[^\s:]+)
      | can't\ cd\ to\ (?P<folder>\S+)
      | python[\d.]*:\ No\ module\ named\ (?P<module>[\w.]+)
      | file\ or\ directory\ not\ found:\ (?P<tests>\S+)
    ).*""",
    re.MULTILINE | re.VERBOSE,
)


def why_it_could_not_run(command: str, candidate: str, status: int, printed: str) -> str | None:
    """None if the command ran, so that its status is of the candidate."""
    if status == 0:  # A pipe has the status of its last program, so `pytset | tail` would pass everything.
        complaints = [line for line in printed.splitlines() if line.startswith(SHELLS_NAME)]
        printed = "" if "||" in command else "\n".join(complaints)
    if found := _OF_THE_SHELL.search(printed) or _WANTS_THE_ROW.search(printed):
        return _as_a_sentence(found[0])
    for found in _MISSING.finditer(printed):
        name = found[found.lastgroup or 0]
        if (
            "/" in name and printed[: found.start()].strip()
        ):  # An earlier step was to make it, as a compiler does.
            return None
        if _names(command, name):
            return None if _writes(command, name) else _as_a_sentence(found[0])
        if _names(candidate, name):
            return None
    if status in _NOT_RUN:
        return _as_a_sentence(printed.strip().rpartition("\n")[2] or f"its exit status was {status}")
    return None


def _names(text: str, path: str) -> bool:
    return bool(re.search(rf"(?<![\w.-]){re.escape(path.rpartition('/')[2] or path)}(?![\w.-])", text))


def _writes(command: str, path: str) -> bool:
    """Then what is wrong with the file is the candidate's doing."""
    return bool(re.search(rf"(?:>|-o|tee) *(?:\S*/)?{re.escape(path.rpartition('/')[2])}(?![\w.-])", command))


def _as_a_sentence(line: str) -> str:
    return re.sub(rf"^{SHELLS_NAME}: (?:(?:line )?\d+: )?", "", line).rstrip(". ") + "."
