"""Single judgements: the prompts, the reading of scores, and the Grader actor."""
