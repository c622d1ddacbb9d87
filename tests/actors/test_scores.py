import json
from pathlib import Path

import msgspec
import pytest

from turnward.actors.grader.scores import Token, VerifierReply, read_score
from turnward.protocol.errors import TurnwardError

CASES = [json.loads(line) for line in Path(__file__).with_name("score_cases.jsonl").read_bytes().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_a_reply_gives_its_score_or_its_error(case):
    tokens = msgspec.convert(case["tokens"] or [], list[Token])
    reply = VerifierReply(case["content"] or "", tokens, case["finish_reason"], case["prefill"])
    if case["expected"] == "error":
        with pytest.raises(TurnwardError) as raised:
            read_score(reply, case["tag"])
        assert raised.value.code == case["error_kind"]
    else:
        score = read_score(reply, case["tag"])
        assert score.value == pytest.approx(case["expected"], abs=1e-6)
        assert score.one_hot == ("degenerate" in case["flags"])


@pytest.mark.parametrize(
    ("scale", "options", "expected"),
    [("yes_no", {"Yes": -0.5108, " yes": -2.3026, "No": -1.204, "Not": -9}, 0.7), ("a_best", {"A": 0}, 1)],
)
def test_the_other_scales(scale, options, expected):
    top = [{"token": token, "logprob": logprob} for token, logprob in options.items()]
    tokens = msgspec.convert([{**top[0], "top_logprobs": top}], list[Token])
    assert read_score(VerifierReply("", tokens, "stop"), None, scale).value == pytest.approx(
        expected, abs=1e-3
    )
