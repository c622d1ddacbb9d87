"""Loop detection: the pure watch and its rules, and the StreamGuard actor."""
