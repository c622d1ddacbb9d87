"""Copies of a git work tree, and the way back from one. Only `patches` writes to the user's folder."""
