"""Admits turns, runs each to its one `ended`, and wires the actors together."""
