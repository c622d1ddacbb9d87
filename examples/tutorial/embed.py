import turnward

with turnward.open_sync_runtime() as rt:
    with rt.turn("Describe Mars.", guard={"on_hit": "retry"}) as turn:
        for event in turn:
            if isinstance(event, turnward.Hit):
                print(f"The guard found a loop: {event.unit!r}")
    print(turn.ended.outcome, repr(turn.ended.text))

    verdict = rt.verify("Which planet is closest to the Sun?", n=3)
    print(verdict.best, round(verdict.score, 2), verdict.verified)
