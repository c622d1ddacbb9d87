"""A copy of the work tree, the change that is taken from it, and its way back into the user's folder."""

import os
import random
import shutil
import subprocess
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

import pytest

from tests.repositories import LINES, copies, out, sh, state_of
from tests.support import seeds
from turnward import TurnwardError
from turnward.runtime.copies import patches, scratch
from turnward.runtime.copies.protection import Glob
from turnward.runtime.copies.snapshot import open_snapshot

pytestmark = pytest.mark.usefixtures("repository")


@asynccontextmanager
async def a_copy():
    async with open_snapshot(Path.cwd(), copies=1) as snapshot, snapshot.place_for_a_copy() as place:
        yield await snapshot.copy_to(place)
    assert not copies()


def within(copy, script):
    done = subprocess.run(["sh", "-ec", script], cwd=copy.folder, env=copy.variables, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode().strip()


async def changed_by(script, setup=None, protect=()):
    """The patch, and the files as the check would find them."""
    globs = [Glob.of(glob, Path.cwd(), "") for glob in protect]
    async with a_copy() as copy:
        if setup:
            within(copy, setup)
            await copy.begin_here(globs)
        within(copy, script)
        await (await copy.end_here(globs)).difference.write(out("change.patch"))
        return out("change.patch"), state_of(copy.root)


async def apply(patch):
    await patches.apply(patch, Path.cwd())
    assert not copies()


async def test_a_copy_has_the_files_the_index_and_the_history_but_nothing_ignored():
    sh("git tag v1; git branch other; echo staged > a; git add a; echo more >> a; echo new > b")
    sh("rm tests/check.sh; ln -s a link; echo 'echo hi' > tool; chmod +x tool")
    sh("echo x > c.log; git add -f c.log; echo y > d.log")
    seen = "git status --short; git log --oneline --decorate --all; git diff; git config user.name"
    async with a_copy() as copy:
        assert state_of(copy.root) == {name: file for name, file in state_of().items() if name != "d.log"}
        assert within(copy, seen) == sh(seen)
        assert copy.root.name == "project"


async def test_nothing_that_is_done_with_git_in_a_copy_reaches_the_repository_or_another_copy(monkeypatch):
    sh("git clone -q --bare . $OUT/remote; git remote add origin $OUT/remote; git config --global a.b mine")
    sh("echo stashed >> code.txt; git stash -q; echo dirty >> code.txt")
    monkeypatch.setenv("GIT_DIR", str(Path(".git").absolute()))  # As in a hook.
    before = [state_of(folder, with_git=True) for folder in (".", out(), os.environ["HOME"])]
    async with (
        open_snapshot(Path.cwd(), copies=2) as snapshot,
        snapshot.place_for_a_copy() as one,
        snapshot.place_for_a_copy() as another,
    ):
        first = await snapshot.copy_to(one)
        second = await snapshot.copy_to(another)
        within(first, "git stash -q; git checkout -qb theirs; git branch -D main; git config x.y z")
        within(first, "git commit -q --allow-empty -m Theirs; git config --global a.b theirs; git gc -q")
        within(first, "if git push origin theirs; then exit 1; fi; git fetch -q origin")
        seen = within(second, "git branch; git stash list; git config a.b; git config x.y || true")
    assert seen == "* main\nmine"
    assert [state_of(folder, with_git=True) for folder in (".", out(), os.environ["HOME"])] == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "prepare",
    [
        "git checkout -q --detach",
        "rm -rf .git; git init -q",
        "rm -rf .git; git init -q --object-format=sha256; git add .",
        "git update-index --split-index",
        "git sparse-checkout set nothing",
        "git checkout -qb b; echo b > code.txt; git commit -qam B; git checkout -q main; echo m > code.txt; "
        "git commit -qam M; git merge b || true",
        "mv .git $OUT/main.git; rm -rf ./* .gitignore; git -C $OUT/main.git worktree add -q $PWD",
        "git commit -q --allow-empty -m Two; mv .git $OUT/full; rm -rf ./* .gitignore; "
        "git clone -q --depth 1 file://$OUT/full .",
        r"git config 'odd.a \"b\".c' 'x # \ \"y\"'; printf '[odd]\n\tflag\n' >> .git/config",
    ],
    ids=["detached", "unborn", "sha256", "split", "sparse", "merging", "linked", "shallow", "odd settings"],
)
async def test_a_repository_in_any_state_is_copied_and_changed(prepare):
    sh(prepare)
    seen = "git status --short --branch | sed 's/[.][.][.].*//'; git config --get-regexp odd || true"
    async with a_copy() as copy:
        assert within(copy, seen) == sh(seen)
    patch, wanted = await changed_by("echo fixed >> code.txt")
    await apply(patch)
    assert state_of() == wanted


async def test_every_kind_of_change_comes_back_uncommitted_though_it_was_committed():
    sh(r"printf '\0\1' > blob; echo gone > gone; echo x > tool; echo f > file; mkdir folder; : > folder/g")
    sh("git add .; git commit -qm More; echo mine > untracked; seq 50 > uncommitted")
    head = sh("git rev-parse HEAD; cat .git/index | cksum")
    patch, wanted = await changed_by(r"""
        git mv code.txt renamed.txt; echo fixed >> renamed.txt; rm gone untracked; chmod +x tool
        printf '\0\2\377' > blob; printf '\0' > 'new "odd" näme'; echo 51 >> uncommitted; ln -s blob link
        rm file; mkdir file; echo in > file/in; rm -r folder; echo flat > folder; touch empty
        echo kept > forced.log; git add -f forced.log; git add .; git commit -qm Theirs
        git init -q inner; echo deep > inner/deep; printf 'no end' > "$(printf 'bad\377\nname')"
    """)
    await apply(patch)
    assert state_of() == wanted
    assert sh("git rev-parse HEAD; cat .git/index | cksum") == head
    assert b"rename from code.txt" in patch.read_bytes()


async def test_line_endings_and_filters_change_no_byte():
    sh("git config core.autocrlf input; git config filter.up.clean 'tr a-z A-Z'")
    sh(r"echo '*.up filter=up' > .gitattributes; echo low > a.up; printf 'a\r\nb \r\n' > dos; git add .")
    patch, wanted = await changed_by(r"printf 'c \r\n' >> dos; echo lower >> a.up")
    await apply(patch)
    assert state_of() == wanted
    assert (Path("dos").read_bytes(), Path("a.up").read_text()) == (b"a\r\nb \r\nc \r\n", "low\nlower\n")


async def test_a_private_file_stays_private_and_an_emptied_folder_goes():
    Path("code.txt").chmod(0o600)
    patch, _ = await changed_by("echo fixed >> code.txt; chmod +x code.txt; rm tests/check.sh")
    await apply(patch)
    assert (state_of()["code.txt"][0], Path("tests").exists()) == ("-rwx------", False)


async def test_what_the_setup_wrote_is_no_part_of_the_change():
    setup = "sed -i 1s/.*/set-up/ code.txt; mkdir build out; touch build/x out/y out/z.log"
    patch, _ = await changed_by("echo fixed >> code.txt; echo mine > out/mine; : > .gitignore", setup)
    await apply(patch)
    assert sh("git status --short -uall").split("\n") == ["M .gitignore", " M code.txt", "?? out/mine"]
    assert Path("code.txt").read_text() == LINES + "fixed\n"


async def test_protected_files_are_as_they_were_for_the_check_and_are_not_in_the_change():
    sh("echo b > tests/b; echo c > tests/c")
    script = "echo true > tests/check.sh; rm tests/b; chmod +x tests/c; touch tests/new tests/hid.log"
    patch, checked = await changed_by(
        f"{script}; rm tests/made; echo > fix", "echo m > tests/made", ["tests/*"]
    )
    assert checked.pop("tests/made")[1] == b"m\n"
    await apply(patch)
    assert (state_of(), sh("git diff --stat; ls tests")) == (checked, "b\nc\ncheck.sh")


@pytest.mark.slow
@pytest.mark.parametrize("glob", ["build", "build/*", "build/tests/*.sh"])
async def test_what_the_setup_made_is_protected_even_if_it_is_ignored(glob):
    setup = "mkdir -p build/tests; echo false > build/tests/a.sh"
    patch, checked = await changed_by("echo true | tee build/tests/a.sh build/tests/b.sh", setup, [glob])
    assert (checked["build/tests/a.sh"][1], "build/tests/b.sh" in checked) == (b"false\n", False)
    assert patch.read_text() == ""


@pytest.mark.parametrize(
    ("script", "stashed", "undone", "is_kept"),
    [
        ("git stash -uq; sed -i 1s/.*/fixed/ code.txt", ["code.txt", "notes"], [], True),
        ("git stash -uq; git stash apply -q; sed -i 1s/.*/fixed/ code.txt", [], [], True),
        ("git stash -uq; git stash pop -q; sed -i 1s/.*/fixed/ code.txt; echo more >> notes", [], [], True),
        (
            "git reset -q --hard; git clean -fdq; sed -i 1s/.*/fixed/ code.txt",
            [],
            ["code.txt", "notes"],
            False,
        ),
    ],
)
async def test_uncommitted_work_that_is_stashed_stays_and_any_that_is_removed_is_named(
    script, stashed, undone, is_kept
):
    sh("echo precious >> code.txt; echo mine > notes")
    async with a_copy() as copy:
        within(copy, script)
        change = await copy.end_here([])
        await change.difference.write(out("change.patch"))
    await apply(out("change.patch"))
    assert (*change.uncommitted, sh("head -1 code.txt")) == (stashed, undone, "fixed")
    assert (Path("notes").exists(), "precious" in Path("code.txt").read_text()) == (is_kept, is_kept)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        ("git mv code.txt moved.txt; echo precious >> moved.txt", "git stash -uq"),
        ("rm code.txt", "git stash -q"),
        ("chmod +x code.txt", "git stash -q"),
        ("sed -i 5s/.*/precious/ code.txt", "git stash -q; sed -i 5s/.*/theirs/ code.txt"),
    ],
)
async def test_a_stash_takes_no_kind_of_uncommitted_work(mine, theirs):
    sh(mine)
    before = state_of()
    patch, _ = await changed_by(theirs)
    with pytest.raises(TurnwardError, match="same lines") if "theirs" in theirs else nullcontext():
        await apply(patch)
    assert state_of() == before


async def test_an_untracked_file_can_be_rewritten_or_moved_after_a_stash_was_applied():
    sh("echo mine > notes; seq 50 > numbers")
    patch, wanted = await changed_by(
        "git stash -uq; git stash apply -q; echo theirs > notes; mv numbers moved"
    )
    await apply(patch)
    assert state_of() == wanted


async def test_protection_spares_an_empty_folder_that_the_setup_made():
    async with a_copy() as copy:
        globs = [Glob.of("tests/*", Path.cwd(), "")]
        within(copy, "mkdir -p tests/build/empty; touch tests/build/file")
        await copy.begin_here(globs)
        await copy.end_here(globs)
        assert (copy.root / "tests/build/empty").is_dir()


async def test_what_is_left_out_of_a_change_is_named_but_for_caches():
    async with a_copy() as copy:
        within(copy, "touch lock untouched of-the-setup.log; echo __pycache__ >> .gitignore")
        await copy.begin_here([])
        within(copy, "echo 2 | tee lock of-the-setup.log my_cache.log; git worktree add -q w")
        within(copy, "mkdir build __pycache__; touch build/x __pycache__/y")
        change = await copy.end_here([])
        assert (change.left_out, await change.difference.diffstat()) == (
            ["lock", "of-the-setup.log", "build/", "my_cache.log"],
            "",
        )


async def test_settings_in_variables_are_kept_and_the_way_to_the_users_hooks_is_not(monkeypatch):
    sh("git config core.hooksPath $PWD/.git/hooks")
    for name, value in {"COUNT": "1", "KEY_0": "a.b", "VALUE_0": "given"}.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    async with a_copy() as copy:
        assert within(copy, "git config a.b; git config core.hooksPath || true") == "given"


async def test_a_patch_is_not_applied_to_a_repository_around_the_one_that_it_was_made_in():
    patch, _ = await changed_by("echo new > new")
    sh("rm -rf .git; git init -q ..")
    with pytest.raises(TurnwardError, match="no longer the top folder"):
        await apply(patch)
    assert not Path("../new").exists()


@pytest.mark.parametrize(
    ("glob", "subfolder", "covered"),
    [
        ("tests", "", "tests/a.py tests/deep/test_b.py pkg/tests/c.py"),
        ("./tests/", "", "tests/a.py tests/deep/test_b.py"),
        ("tests/**", "", "tests/a.py tests/deep/test_b.py"),
        ("tests/**/*.py", "", "tests/a.py tests/deep/test_b.py"),
        ("test_*.py", "", "tests/deep/test_b.py test_d.py"),
        ("**/test_*.py", "", "tests/deep/test_b.py test_d.py"),
        ("*.py", "pkg/", "pkg/tests/c.py"),
        ("tests/*", "pkg/", "pkg/tests/c.py"),
        ("../tests/a.py", "pkg/", "tests/a.py"),
        ("/top/test_d.py", "pkg/", "test_d.py"),
        (".", "pkg/", "pkg/tests/c.py"),
    ],
)
def test_a_glob_is_read_from_where_the_user_is(glob, subfolder, covered):
    paths = ["tests/a.py", "tests/deep/test_b.py", "pkg/tests/c.py", "test_d.py", "contests/e.py"]
    assert [*filter(Glob.of(glob, Path("/top"), subfolder).covers, paths)] == covered.split()


async def test_the_users_own_edits_to_other_lines_are_kept_even_within_the_context():
    sh("echo uncommitted >> code.txt")
    patch, _ = await changed_by("sed -i 10s/.*/theirs/ code.txt")
    sh("sed -i 12s/.*/mine/ code.txt")
    await apply(patch)
    assert sh("sed -n '10p;12p;21p' code.txt").split() == ["theirs", "mine", "uncommitted"]


@pytest.mark.parametrize(
    ("theirs", "mine", "words"),
    [
        ("sed -i 10s/.*/theirs/ code.txt", "sed -i 10s/.*/mine/ code.txt", "same lines of code.txt"),
        ("echo fixed >> code.txt", "rm code.txt", "code.txt"),
        ("rm code.txt", "echo mine >> code.txt", "code.txt"),
        ("echo theirs > new", "echo mine > new", "new"),
        ("echo theirs > new", "echo new > .git/info/exclude; echo mine > new", "new"),
        ("echo theirs > new", "mkdir new; echo mine > new/mine", "new is a folder"),
        ("mkdir new; echo theirs > new/file", "echo mine > new", "new is in the way"),
        ("mkdir new; echo theirs > new/file", "ln -s tests new", "new is in the way"),
    ],
)
async def test_a_change_that_no_longer_fits_touches_nothing(theirs, mine, words):
    patch, _ = await changed_by(f"{theirs}; echo a > a; echo z > z; rm .gitignore")
    sh(mine)
    before = state_of(with_git=True)
    with pytest.raises(TurnwardError, match=f"{words}.*Nothing was touched") as raised:
        await apply(patch)
    assert (raised.value.code, state_of(with_git=True)) == ("not_applied", before)


async def test_a_disk_that_fills_up_during_the_apply_loses_nothing(monkeypatch):
    patch, _ = await changed_by("echo fixed >> code.txt; echo z > z; rm .gitignore")
    before = state_of()
    copy = shutil.copy

    def until_full(source, target, **options):
        copy(source, target, **options)
        if source.name == "z":
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "copy", until_full)
    with pytest.raises(TurnwardError, match="No space left"):
        await apply(patch)
    assert state_of() == before


@pytest.mark.parametrize(
    ("prepare", "folder", "words"),
    [
        ("rm -rf .git", ".", "Attempts need a git repository"),
        ("git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),lib", ".", "submodules.*: lib"),
        ("git init -q vendor", ".", "vendor/ is a repository of its own"),
        ("mkdir -p build/deep", "build/deep", "git ignores build/deep/"),
        ("truncate -s 15T huge", ".", "Too little disk space.*Set TMPDIR"),
    ],
)
async def test_what_cannot_be_copied_is_refused_with_the_reason(prepare, folder, words):
    sh(prepare)
    with pytest.raises(TurnwardError, match=words):
        async with open_snapshot(Path(folder).absolute(), copies=1):
            pytest.fail("It was copied.")
    assert not copies()


async def test_a_change_over_the_limit_names_its_largest_file():
    with pytest.raises(TurnwardError, match=r"limit is 256 MiB. The largest is dump"):
        await changed_by("truncate -s 300M dump; truncate -s 900M ignored.log")


async def test_a_sweep_takes_only_what_nobody_holds():
    left = Path(os.environ["TMPDIR"], "turnward-copies-old/0")
    sh(f"mkdir -p {left}; touch {left}/file; chmod a-w {left}")
    async with a_copy() as copy:
        await scratch.sweep()
        assert (left.parent.exists(), copy.root.exists()) == (False, True)


async def test_a_folder_can_take_the_place_of_a_link_that_was_renamed():
    sh("ln -s tests link")
    patch, wanted = await changed_by("mv link moved; mkdir link; echo in > link/file")
    await apply(patch)
    assert state_of() == wanted


@pytest.mark.parametrize("seed", seeds(20))
async def test_any_edits_of_any_work_tree_come_back_exactly(seed):
    rng = random.Random(seed)

    def edits(count):
        for _ in range(count):
            path = "/".join(rng.choices("ab", k=rng.randint(1, 3)))
            folders = [path[:end] for end in range(1, len(path), 2)]
            place = "".join(f"[ -d {one} -a ! -L {one} ] || (rm -f {one}; mkdir {one}); " for one in folders)
            place += f"rm -rf {path}"
            yield rng.choice(
                [
                    f"{place}; seq {rng.randint(0, 40)} > {path}",
                    rf"{place}; printf '\0{rng.random()}\r\n' > {path}; chmod +x {path}",
                    f"{place}; ln -s ../tests {path}",
                    f"{place}; mv code.txt {path} || true",
                    place,
                    "git add -A",
                    "git add -A; git commit -q --allow-empty -m More",
                ]
            )

    sh("\n".join(edits(8)))
    patch, wanted = await changed_by("\n".join(edits(8)))
    await apply(patch)
    assert state_of() == wanted
