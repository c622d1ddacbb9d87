"""The rubrics that ship with turnward, and their parser."""
