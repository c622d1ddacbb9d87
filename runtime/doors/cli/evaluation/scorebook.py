"""What `eval` gathers from each question, and the result that it all comes to."""

from collections.abc import Sequence

from turnward.protocol.results import Spend
from turnward.runtime.doors.cli.evaluation.kept import Ruling, Sample
from turnward.runtime.doors.cli.evaluation.replay import Comparisons, Played, Way
from turnward.runtime.doors.cli.evaluation.summary import Evaluation, MethodSummary, Troubles, summarise
from turnward.runtime.doors.cli.evaluation.trial import Trial
from turnward.runtime.flows.checks import tells_of_a_timeout

MOST_TROUBLE = 0.2
"""If more than this share of the questions, samples or grades went wrong, no method is advised."""


class Scorebook:
    """It keeps no sample's text, so a long run takes little memory."""

    def __init__(self, comparisons: Comparisons) -> None:
        self.trouble = Troubles()
        self._comparisons = comparisons
        self._questions: list[dict[Way, Played]] = []
        self._some_had_no_fault = False

    def add(self, trial: Trial, played: dict[Way, Played]) -> None:
        self._questions.append(played)
        for sample in trial.kept.samples:
            self._count_a_sample(sample, needs_an_answer=bool(trial.key))
        for ruling in trial.rulings_used.values():
            self._count_a_ruling(ruling)
        if trial.as_ask_would.finder and trial.as_ask_would.finder.doubt:
            self.trouble.too_hard_to_compare += 1

    def result(self, asked: int, usage: Spend, currency: str) -> Evaluation:
        trouble = self.trouble
        result = Evaluation(
            questions=len(self._questions),
            failed=asked - len(self._questions),
            methods=self._summaries(self._comparisons.main()),
            usage=usage,
            currency=currency,
            over_n=self._summaries(self._comparisons.over_n()),
            over_accept=self._summaries(self._comparisons.over_the_bar()),
            trouble=trouble,
        )
        unusable = (
            trouble.cut_samples + trouble.lost_samples + trouble.without_an_answer + trouble.checks_timed_out
        )
        shares = (
            (result.failed, asked),
            (unusable, trouble.samples),
            (trouble.failed_grades, trouble.grades),
        )
        is_sound = not (trouble.checks_not_run or trouble.fault_of_all)
        if is_sound and all(wrong <= MOST_TROUBLE * total for wrong, total in shares):
            result.advice = result.best_buy().method
        return result

    def _summaries(self, ways: Sequence[Way]) -> list[MethodSummary]:
        played = [way for way in ways if not (way.needs_the_verifier and self.trouble.nothing_was_graded)]
        return summarise(played, self._questions, self._comparisons)

    def _count_a_sample(self, sample: Sample, *, needs_an_answer: bool) -> None:
        trouble = self.trouble
        trouble.samples += 1
        if sample.cut:
            trouble.cut_samples += 1
        elif sample.lost:
            trouble.lost_samples += 1
        elif tells_of_a_timeout(sample.fault):
            trouble.checks_timed_out += 1
        elif sample.answer is None and needs_an_answer:
            trouble.without_an_answer += 1
        if not (sample.fault or sample.cut or sample.lost):
            self._some_had_no_fault = True
        trouble.fault_of_all = (
            None if self._some_had_no_fault else trouble.fault_of_all or sample.fault or None
        )

    def _count_a_ruling(self, ruling: Ruling) -> None:
        trouble = self.trouble
        trouble.grades += 1
        if ruling.grading == "none":
            trouble.failed_grades += 1
        elif ruling.error:
            trouble.weak_grades += 1
        if ruling.error and (ruling.grading == "none" or not trouble.grading_error):
            trouble.grading_error = ruling.error.message
