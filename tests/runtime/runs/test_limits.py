"""What a run may spend, and what it is told as that runs out."""

import json
from itertools import count

import pytest

from tests.runs import FOR_EVER, agent, costing, run
from tests.support import HANG, LOOP, cli, server_error
from turnward.testing import Reply, ScriptedUpstream

slow = pytest.mark.slow
A_DOLLAR_A_THOUSAND = "--set prices.input=1000 --set prices.output=1000"
NUMBERS = count()


def told(upstream):
    return ["Finish now" in json.dumps(request.body) for request in upstream.requests]


def without_end():
    """A reply that never repeats itself."""
    return Reply("".join(f"{number * 7919 % 100_003:x} " for number in range(20_000)), delay=0.001, chunk=40)


@pytest.mark.parametrize(
    "limit",
    [
        "--max-requests 10",
        pytest.param("--max-tokens 10k", marks=slow),
        f"--max-cost 10 {A_DOLLAR_A_THOUSAND}",
    ],
)
async def test_a_limit_ends_the_run_and_the_model_is_told_once_before(limit):
    upstream = ScriptedUpstream(costing(1_000))
    done = await run(upstream, limit, FOR_EVER)
    assert done.ending == ("over_budget", 82)
    assert told(upstream) == [False] * 9 + [True]
    assert (done.record["requests"], done.record["usage"]["input_tokens"]) == (10, 10_000)
    assert (done.record["told_to_finish"], "requests: 11, 1 not sent" in done.err) == (True, True)
    assert f"The run reached {limit.split()[0]}" in done.err.splitlines()[-1]


@slow
async def test_an_agent_that_finishes_on_its_last_request_has_finished():
    done = await run(ScriptedUpstream(costing(500)), "--max-requests 2 --max-tokens 1000", "ask(); ask()")
    assert done.ending == ("finished", 0)


@slow
async def test_a_reply_that_turns_out_to_have_passed_the_limit_ends_the_run_at_once():
    done = await run(ScriptedUpstream(costing(5_000)), "--max-tokens 1000", "ask(); time.sleep(60)")
    assert (done.ending, done.record["command_status"]) == (("over_budget", 82), 143)


async def test_the_limit_holds_across_parallel_requests_and_restarts():
    upstream = ScriptedUpstream(Reply("Fine", delay=0.02))
    many = "[threading.Thread(target=ask).start() for _ in range(8)]"
    done = await run(upstream, "--max-requests 20", ["sh", "-c", 'while :; do "$@"; done', "-", *agent(many)])
    assert (done.ending, upstream.open) == (("over_budget", 82), 0)
    assert 16 <= len(upstream.requests) <= done.record["requests"] == 20


@slow
async def test_retries_and_judgements_count():
    upstream = ScriptedUpstream(LOOP, lambda request: f"Answer {next(NUMBERS)}")
    done = await run(upstream, "--max-requests 6", "ask()\nwhile True: ask(model='m+verify')")
    assert (done.ending, done.record["requests"]) == (("over_budget", 82), 6)
    assert len(upstream.requests) <= 6


@slow
@pytest.mark.parametrize("limit", ["--max-tokens 1000", f"--max-cost 1 {A_DOLLAR_A_THOUSAND}"])
async def test_a_request_that_cannot_fit_is_not_sent(limit):
    upstream = ScriptedUpstream()
    done = await run(upstream, limit, "ask('word ' * 2_000)")
    assert (done.ending, upstream.requests) == (("over_budget", 82), [])


@slow
@pytest.mark.parametrize("limit", ["--max-tokens 1000", f"--max-cost 1 {A_DOLLAR_A_THOUSAND}"])
async def test_replies_in_flight_are_cut_together_at_the_limit(limit):
    upstream = ScriptedUpstream(HANG, without_end())
    code = "threading.Thread(target=ask).start(); time.sleep(0.3); ask()"
    done = await run(upstream, f"{limit} --set guard.enabled=false", code)
    assert done.ending == ("over_budget", 82)
    assert [(request.closed, request.finished) for request in upstream.requests] == [(True, False)] * 2
    assert 900 < done.record["usage"]["output_tokens"] < 1_500


@slow
async def test_a_prompt_that_was_cached_last_time_is_not_refused_at_its_full_price():
    upstream = ScriptedUpstream(costing(1_000, prompt_tokens_details={"cached_tokens": 1_000}))
    flags = f"--max-cost 1.05 {A_DOLLAR_A_THOUSAND} --set prices.cached=100"
    done = await run(upstream, flags, "while True: ask('word' * 990)")
    assert (len(upstream.requests), done.record["usage"]["cost"]) == (10, pytest.approx(1))


@slow
async def test_time_ends_a_run_whose_request_hangs_and_the_model_is_told_before():
    upstream = ScriptedUpstream(lambda request: HANG if any(told(upstream)) else Reply("Fine", delay=0.01))
    done = await run(upstream, "--max-time 3s", FOR_EVER)
    assert (done.ending, told(upstream).count(True), upstream.open) == (("over_budget", 82), 1, 0)
    assert "--max-time (3s)" in done.record["reason"]


@slow
async def test_each_named_agent_is_told_but_no_side_job_and_no_request_that_failed_counts():
    upstream = ScriptedUpstream(costing(900), server_error("Overloaded", 500), costing(1))
    code = """
parent = {"x-claude-code-session-id": "s"}
ask(headers=parent, tools=TOOLS)
for _ in range(3): ask(headers=parent, tools=TOOLS)
ask(headers={"x-claude-code-session-id": "title"})
for _ in range(2): ask(headers=parent | {"x-claude-code-agent-id": "child"}, tools=TOOLS)
"""
    await run(upstream, "--max-tokens 1000", code)
    assert told(upstream) == [False, True, True, False, False, True, False]


@slow
async def test_a_request_that_is_no_turn_is_counted_too():
    usage = {"data": [0.5] * 10_000, "usage": {"prompt_tokens": 400, "total_tokens": 400}}
    upstream = ScriptedUpstream(Reply(raw=[json.dumps(usage).encode()]), strict=False)
    code = "while True: post(os.environ['OPENAI_BASE_URL'] + '/embeddings', {'model': 'e', 'input': 'Hm'})"
    done = await run(upstream, f"--max-cost 1 {A_DOLLAR_A_THOUSAND}", code)
    assert (done.ending, len(upstream.requests)) == (("over_budget", 82), 3)
    assert done.record["models"]["e"]["cost"] == pytest.approx(1.2)


async def test_a_model_with_no_price_ends_the_run_and_the_message_gives_a_cure_that_works():
    upstream = ScriptedUpstream(costing(1_000))
    done = await run(upstream, "--max-cost 5", "while True: ask(model='own-4.5')")
    assert (done.ending, len(upstream.requests)) == (("over_budget", 82), 1)
    cure = "--set routes.own-4.5.prices.input=3 --set routes.own-4.5.prices.output=15"
    assert cure in done.err
    done = await run(upstream, f"--max-cost 5 {cure}", "ask(model='own-4.5')")
    assert (done.ending, done.record["usage"]["cost"]) == (("finished", 0), pytest.approx(0.003))
    assert "the-agents-own-key" in upstream.requests[-1].headers["authorization"]


@slow
async def test_the_cost_that_a_server_reports_is_kept_to():
    upstream = ScriptedUpstream(costing(1_000, cost=0.3))
    done = await run(upstream, "--max-cost 1", "while True: ask('word' * 990)")
    assert (done.ending, len(upstream.requests)) == (("over_budget", 82), 3)
    assert "costing 0.9 USD as its server reported" in done.err


@slow
async def test_the_table_prices_each_model_by_itself():
    code = "ask(model='gpt-4o'); ask(model='gpt-4o-mini')"
    done = await run(ScriptedUpstream(costing(100_000)), "--max-cost 5", code, TURNWARD_PRICE_TABLE="true")
    costs = {model: (spend["cost"], spend["priced_by"]) for model, spend in done.record["models"].items()}
    assert costs == {"gpt-4o": (0.25, "table"), "gpt-4o-mini": (0.015, "table")}


@slow
async def test_prices_apply_to_the_commands_own_server_even_if_another_tools_key_is_set():
    flags = f"--max-cost 5 {A_DOLLAR_A_THOUSAND} --set currency=EUR"
    env = {"DEEPSEEK_API_KEY": "for-another-tool", "OPENAI_BASE_URL": ""}
    done = await run(ScriptedUpstream(costing(1_000)), flags, "ask(variable='DEEPSEEK_BASE_URL')", **env)
    assert (done.record["usage"]["cost"], done.record["currency"]) == (1, "EUR")


@slow
async def test_a_setting_that_a_run_cannot_honour_names_the_flag():
    done = await run(ScriptedUpstream(), "--set quota.tokens=5", "ask()", TURNWARD_QUOTA_COST="1")
    assert "quota.tokens does nothing in a run. Use --max-tokens." in done.err
    assert "quota.cost does nothing in a run. Use --max-cost." in done.err


@slow
@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--max-time", "90"),
        ("--max-time", "2d"),
        ("--max-cost", "0"),
        ("--max-cost", "nan"),
        ("--max-tokens", "1,000"),
        ("--max-requests", "2.5"),
        ("--check", " "),
    ],
)
async def test_a_bad_limit_is_refused_before_the_command_starts(flag, value):
    status, out, err = await cli("run", flag, value, "--", "echo", "started")
    assert (status, out, f"argument {flag}" in err) == (2, "", True)


@slow
async def test_limits_are_read_as_people_type_them():
    done = await run(ScriptedUpstream(), "--max-tokens 1.1m --max-time 1H30m --max-cost .5", ["true"])
    assert done.record["limits"] == {"tokens": 1_100_000, "seconds": 5_400, "cost": 0.5}


@slow
async def test_one_dear_request_whose_prompt_is_then_cached_neither_ends_the_run_nor_hurries_it():
    upstream = ScriptedUpstream(
        costing(1_000), costing(1_000, prompt_tokens_details={"cached_tokens": 1_000})
    )
    flags = f"--max-cost 1.5 {A_DOLLAR_A_THOUSAND} --set prices.cached=100"
    done = await run(upstream, flags, "for _ in range(3): ask('word' * 990)")
    assert (done.ending, told(upstream)) == (("finished", 0), [False] * 3)


@slow
async def test_a_first_reply_that_is_cut_before_its_cost_comes_is_priced_by_the_next():
    done = await run(ScriptedUpstream(LOOP, costing(1_000, cost=1)), "--max-cost 50", "ask()")
    assert (done.ending, done.record["usage"]["cost"] > 2) == (("finished", 0), True)
    done = await run(ScriptedUpstream(LOOP), "--max-cost 50", FOR_EVER)
    assert (done.ending, "has no price" in done.err, done.record["requests"]) == (
        ("over_budget", 82),
        True,
        4,
    )


@slow
async def test_a_stream_that_is_no_turn_is_cut_at_the_limit_and_a_batch_is_refused():
    upstream = ScriptedUpstream(without_end(), strict=False)
    code = """
url = os.environ["OPENAI_BASE_URL"]
print(post(url + "/batches", {"input_file_id": "f"})["error"]["code"], flush=True)
post(url + "/completions", {"model": "m", "prompt": "Hm", "stream": True})
"""
    done = await run(upstream, "--max-tokens 200", code)
    assert (done.ending, done.out) == (("over_budget", 82), "unsupported\n")
    assert [request.finished for request in upstream.requests] == [False]


@slow
async def test_a_request_that_is_given_up_on_is_not_free_and_one_that_is_never_priced_is_told_of():
    upstream = ScriptedUpstream(HANG, strict=False)
    code = """
body = {"model": "m", "input": "word" * 1_000}
threading.Thread(target=post, args=(os.environ["OPENAI_BASE_URL"] + "/embeddings", body), daemon=True).start()
time.sleep(0.5)
"""
    done = await run(upstream, "--max-cost 5", code)
    assert (done.record["usage"]["input_tokens"] > 1_000, "a limit on cost cannot be kept" in done.err) == (
        True,
        True,
    )


@slow
async def test_a_fee_on_a_tiny_request_neither_keeps_a_long_one_back_nor_makes_its_cut_reply_dear():
    upstream = ScriptedUpstream(costing(20, 5, cost=0.02), LOOP, costing(20_000, 10, cost=0.02))
    done = await run(upstream, "--max-cost 5", "ask(); ask('word ' * 16_000)")
    assert (done.ending, done.record["requests"]) == (("finished", 0), 3)
    assert 0.6 < done.record["usage"]["cost"] < 1


@slow
async def test_a_fee_on_a_later_tiny_request_does_not_make_a_cut_reply_dear():
    upstream = ScriptedUpstream(LOOP, costing(20, 5, cost=0.02))
    done = await run(upstream, "--max-cost 5 --set guard.on_hit=cancel", "ask('word ' * 16_000); ask()")
    assert done.ending == ("finished", 0)
    assert 0.6 < done.record["usage"]["cost"] < 1


@slow
async def test_a_tiny_requests_price_keeps_back_a_long_one_that_cannot_fit():
    upstream = ScriptedUpstream(costing(20, 5, cost=45 * 15e-6))
    done = await run(upstream, "--max-cost 0.5", "ask(); ask('word ' * 160_000)")
    assert (done.ending, len(upstream.requests)) == (("over_budget", 82), 1)


@slow
@pytest.mark.parametrize(
    ("usage", "tokens"),
    [
        ({"prompt_tokens": 0, "total_tokens": 0}, (1_006, 0)),
        ({"prompt_tokens": 5_000, "completion_tokens": None}, (5_000, 0)),
        ({"prompt_tokens": 0, "completion_tokens": 0, "input_tokens": 5_000}, (5_000, 0)),
        ({"prompt_tokens": 0, "completion_tokens": 5_000}, (1_006, 5_000)),
    ],
)
async def test_a_request_that_is_no_turn_counts_however_its_usage_is_told_but_is_not_guarded(usage, tokens):
    upstream = ScriptedUpstream(Reply(raw=[json.dumps({"usage": usage}).encode()]), strict=False)
    code = "post(os.environ['OPENAI_BASE_URL'] + '/embeddings', {'model': 'm', 'input': 'word' * 1_000})"
    done = await run(upstream, "--strict", code)
    assert (done.record["usage"]["input_tokens"], done.record["usage"]["output_tokens"]) == tokens
    assert (done.ending, "Only requests that cannot be guarded" in done.err) == (("unguarded", 84), True)
