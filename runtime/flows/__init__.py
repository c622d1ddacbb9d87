"""What a turn does: answer, choose the best of several answers, or judge."""
