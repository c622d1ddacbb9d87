"""All that shapes a result beside its row. `--resume` reuses a result only under the same terms."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct

from turnward.criteria import library
from turnward.protocol.codec import without
from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Settings, Target, VerifySettings
from turnward.runtime.flows.checks import as_a_table, check_named
from turnward.runtime.flows.launch_faults import files_written_by
from turnward.runtime.settings.routing import Routing

_A_REPORT = re.compile(r"--(?:junit|report|log|html|cov-report)[\w-]*[= ]\S+")
"""A check writes such a file, and does not read it."""


def digest_of(terms: object) -> str:
    return hashlib.sha256(msgspec.json.encode(terms, order="deterministic")).hexdigest()[:16]


def _changed(section: Struct, *left_out: str) -> dict[str, object]:
    """Only what is not at its default, so that a release which adds a setting changes no terms."""
    usual = type(section)()
    values = without(msgspec.structs.asdict(section), *left_out)
    return {name: value for name, value in values.items() if value != getattr(usual, name)}


class Terms:
    """Keys, prices, limits and timeouts are not among them."""

    def __init__(self, settings: Settings, *, is_local: bool) -> None:
        """A local model has a new port each time."""
        self._settings = settings
        self._routing = Routing(settings)
        self._changing_url = settings.base_url if is_local else None
        self._of_checks = cache(self._read_checks)

    def of_a_sample(self, model: str | None) -> object:
        settings = self._settings
        guard = _changed(settings.guard, "alarm", "sound")
        sampling = (
            settings.temperature,
            settings.max_output_tokens,
            settings.builtin_tools,
            settings.max_steps,
        )
        return self._servers(self.generator(model)), sampling, guard

    def of_a_judgement(self, options: VerifySettings) -> object:
        verifier = self._settings.verifier
        how = (verifier.scale, verifier.form, verifier.reasoning, verifier.images, verifier.max_output_tokens)
        rubric = library.load(options.criteria, paths=True)
        asked = (rubric, options.context, options.n_evaluations, options.pivots, options.seed)
        return self._servers(self.verifier()), how, verifier.run_chars, asked

    def of_a_choice(self, options: VerifySettings) -> object:
        """Of choosing among candidates, however they came."""
        judgement = self.of_a_judgement(options) if options.judged else None
        checks = self._of_checks(options.checks)
        timeout = self._settings.check_timeout_ms if checks else None
        return _changed(options, "criteria"), judgement, checks, timeout, _changed(self._settings.track)

    def generator(self, model: str | None) -> list[Target]:
        """Empty if there is none, as a dry run allows."""
        with suppress(TurnwardError):
            return self._routing.generator(model)
        return []

    def verifier(self) -> list[Target]:
        with suppress(TurnwardError):
            return self._routing.verifier()
        return []

    def _servers(self, targets: list[Target]) -> object:
        return [self._server(target) for target in targets]

    def _server(self, target: Target) -> object:
        url = "" if target.base_url == self._changing_url else target.base_url.partition("?")[0].rstrip("/")
        headers = {
            name: value
            for name, value in target.headers.items()
            if not any(key in value for key in target.secrets)
        }
        return url, target.model, target.api, target.dialect, target.opens_thinking, target.params, headers

    def _read_checks(self, names: tuple[str, ...]) -> list[object]:
        """Each with the files that it copies or names, but for those that one of them writes."""
        declared = [check_named(name, self._settings) for name in names]
        tables = [*map(as_a_table, declared)]
        written = {name for table in tables for name in files_written_by(table)}
        paths = [path for table in tables for path in (*table.copy, *_paths_in(table.command))]
        files = [file for path in paths for file in _files_in(Path(os.path.expanduser(path)))]
        return [*declared, *(_content_of(file) for file in files if file.name not in written)]


def _paths_in(command: str) -> Iterator[str]:
    """Its words that are files, and the arguments that are folders of tests."""
    for step in re.split(r"[;&|\n]+", command):
        words = re.findall(r"[\w./~-]+", _A_REPORT.sub("", step))
        yield from filter(os.path.isfile, words)
        yield from (word for word in words[1:] if "test" in os.path.basename(word.rstrip("/")))


def _files_in(path: Path) -> Iterator[Path]:
    """Hidden folders and Python's caches change by themselves."""
    if os.path.isfile(path):
        yield path
    for folder, inner, names in os.walk(path):
        inner[:] = sorted(name for name in inner if not name.startswith((".", "__pycache__")))
        yield from filter(Path.is_file, (Path(folder, name) for name in sorted(names)))


def _content_of(file: Path) -> tuple[bytes, str]:
    with suppress(OSError), file.open("rb") as content:
        return os.fsencode(file), hashlib.file_digest(content, "sha256").hexdigest()
    return os.fsencode(file), ""
