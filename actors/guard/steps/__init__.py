"""Loops across an agent's steps: is it still learning anything? Pure."""
