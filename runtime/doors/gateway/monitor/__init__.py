"""What the page reads: the overview, the lists of sessions, hits, turns and runs, and rendered answers."""
