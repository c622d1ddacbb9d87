"""The one way to find a text's final answer and to compare two, for votes and for `eval`. Pure.

To call two different answers equal is the worse error. So what is in doubt stays as it was written, and a
text in which no answer stands out has none.

`finding` says where a text gives its answer: where it is `marked`, or else in its `conclusion`. `kinds` reads
what is there as one of `numbers`, `options`, `words` or `blocks`. `agreement` says which answers are one.
"""

from turnward.actors.selector.answers.agreement import agree, ballots
from turnward.actors.selector.answers.finding import expected_answers, final_answer

__all__ = ["agree", "ballots", "expected_answers", "final_answer"]
