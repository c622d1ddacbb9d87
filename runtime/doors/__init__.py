"""The ways in. Each turns its input into a command, and the turn's events into its output."""
