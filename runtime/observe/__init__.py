"""Metrics and logs. They watch from outside, and cannot fail a turn."""
