"""Streamed completions, watched as they go."""
