"""A user's git repository, and attempts that are made in it."""

import os
import shlex
import stat
import subprocess
from pathlib import Path

from tests.runs import run
from turnward.testing import ScriptedUpstream

LINES = "".join(f"line {number}\n" for number in range(1, 21))


def sh(script):
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def new_repository(tmp_path, monkeypatch):
    """We are left in it. Beside it is `$OUT`, where a command can leave word for its test."""
    for name, folder in {"HOME": "home", "TMPDIR": "tmp", "OUT": "out"}.items():
        (tmp_path / folder).mkdir()
        monkeypatch.setenv(name, str(tmp_path / folder))
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    root = tmp_path / "project"
    (root / "tests").mkdir(parents=True)
    monkeypatch.chdir(root)
    Path("code.txt").write_text(LINES)
    Path("tests/check.sh").write_text("grep -q fixed code.txt\n")
    Path(".gitignore").write_text("*.log\nbuild/\n")
    sh("git init -q -b main; git config user.name Test; git config user.email test@example.com")
    sh("git add .; git commit -qm First")
    return root


def state_of(folder=".", *, with_git=False):
    """Each file's mode and content."""
    files = {}
    for path in Path(folder).rglob("*"):
        name = str(path.relative_to(folder))
        if (with_git or ".git" not in name.split("/")) and (path.is_symlink() or path.is_file()):
            content = os.readlink(path) if path.is_symlink() else path.read_bytes()
            files[name] = (stat.filemode(path.lstat().st_mode), content)
    return files


def out(name=""):
    return Path(os.environ["OUT"], name)


def copies():
    return sorted(Path(os.environ["TMPDIR"]).glob("turnward-copies-*"))


def by_attempt(*scripts):
    """A command that runs the first script as attempt 0, and so on."""
    cases = "".join(f"{number}) {script}\n;;\n" for number, script in enumerate(scripts))
    return ["sh", "-c", f"case $TURNWARD_ATTEMPT in\n{cases}esac"]


async def attempts(flags, command, upstream=None, **env):
    done = await run(upstream or ScriptedUpstream(), shlex.split(flags), command, **env)
    assert not copies()
    return done


def each(done, key):
    return [attempt[key] for attempt in done.record["attempts"]]
