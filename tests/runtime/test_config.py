from pathlib import Path

import platformdirs
import pytest

import turnward
from tests.support import LOOP, ending, run, scripted
from turnward.runtime.settings.routing import Routing
from turnward.runtime.settings.sources import default_home, load


def test_the_layers_win_in_order_and_files_may_be_saved_on_windows(monkeypatch):
    toml = 'model = "toml"\ntemperature = 0.1\n[guard]\nrepeats = 6\nwindow = 100\n'
    Path("turnward.toml").write_text(toml, "utf-8-sig", newline="\r\n")
    dotenv = "TURNWARD_MODEL=dotenv\n\nTURNWARD_GUARD_REPEATS=7\nTURNWARD_TEMPERATURE=0.2\n"
    Path(".env").write_text(dotenv, "utf-8-sig", newline="\r\n")
    monkeypatch.setenv("TURNWARD_MODEL", "environment")
    monkeypatch.setenv("TURNWARD_TEMPERATURE", "0.3")
    settings, sources, _, _, _ = load({"model": "argument"})
    found = (settings.model, settings.temperature, settings.guard.repeats, settings.guard.window)
    assert found == ("argument", 0.3, 7, 100)
    assert sources["guard.repeats"] == ".env"


@pytest.mark.parametrize(
    ("file", "text", "named"),
    [
        ("turnward.toml", "[guard]\nrepaets = 3", "repaets"),
        ("turnward.toml", "model = ", "turnward.toml"),
        (".env", "TURNWARD_MODLE=x", "TURNWARD_MODLE"),
        (".env", "TURNWARD_GUARD_REPEATS=many", "guard.repeats"),
        (".env", "TURNWARD_VERIFIER_BASE_URL=http://v", "TURNWARD_VERIFIER_MODEL"),
    ],
)
def test_a_bad_setting_is_named(file, text, named):
    Path(file).write_text(text)
    with pytest.raises(turnward.TurnwardError, match=named):
        load({})


def test_other_tools_variables_apply_only_where_ours_are_unset(monkeypatch):
    monkeypatch.setenv("DEEPSEEK_API_KEY", "deep")
    assert Routing(load({}).settings).generator()[0].model == "deepseek-flash"
    monkeypatch.setenv("OPENAI_BASE_URL", "http://openai")
    monkeypatch.setenv("OPENAI_API_KEY", "open")
    assert load({}).settings.api_key == "open"
    assert load({"base_url": "http://mine"}).settings.api_key is None


async def test_a_key_goes_only_to_the_server_it_was_given_for(monkeypatch):
    verifier = {"base_url": "http://verifier.invalid", "model": "v"}
    async with scripted(api_key="secret", verifier=verifier) as (rt, upstream):
        await rt.verify("Why?", n=1)
        await run(rt, route=turnward.Route(base_url="http://other.invalid", model="o"))
    keys = {(r.headers["host"], r.headers.get("authorization")) for r in upstream.requests}
    assert keys == {
        ("scripted.invalid", "Bearer secret"),
        ("verifier.invalid", None),
        ("other.invalid", None),
    }
    monkeypatch.setenv("TURNWARD_BASE_URL", "http://first")
    monkeypatch.setenv("TURNWARD_API_KEY", "secret")
    assert load({"base_url": "http://second"}).settings.api_key is None
    assert "secret" not in repr(load({}))


def test_the_verifiers_key_does_not_follow_a_changed_url():
    Path("turnward.toml").write_text('base_url = "http://a.invalid"\nmodel = "m"\nverifier.api_key = "for-a"')
    assert Routing(load({}).settings).verifier()[0].api_key == "for-a"
    assert Routing(load({"base_url": "http://b.invalid"}).settings).verifier()[0].api_key is None


@pytest.mark.parametrize("typed", ["Retry", " retry", "RETRY "])
async def test_a_choice_may_be_typed_in_any_case_in_any_source(monkeypatch, typed):
    Path("turnward.toml").write_text(f'guard.on_hit = "{typed}"\nbuiltin_tools = ["Verify_Answer"]')
    assert (load({}).settings.guard.on_hit, load({}).settings.builtin_tools) == ("retry", ("verify_answer",))
    Path("turnward.toml").unlink()
    async with scripted(LOOP, "Fine") as (rt, _):
        assert (await ending(rt, "Why?", guard={"on_hit": typed})).outcome == "completed"
    monkeypatch.setenv("TURNWARD_GUARD_ON_HIT", typed)
    assert load({}).settings.guard.on_hit == "retry"


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("GUARD_ON_HIT", "again", "one of cancel, report, retry"),
        ("GUARD_PHRASES", "wait", r'\["one", "two"\]'),
    ],
)
def test_a_wrong_value_says_what_would_be_right(monkeypatch, name, value, said):
    with pytest.raises(turnward.TurnwardError, match=r"`verifier\.form` is one of pair, single"):
        load({"verifier": {"form": "both"}})
    monkeypatch.setenv(f"TURNWARD_{name}", value)
    with pytest.raises(turnward.TurnwardError, match=said):
        load({})


@pytest.mark.parametrize("chosen", ["/state", " /state ", "", "relative"])
def test_the_default_home_is_where_platformdirs_puts_it(chosen, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", chosen)
    assert default_home() == platformdirs.user_state_path("turnward")
