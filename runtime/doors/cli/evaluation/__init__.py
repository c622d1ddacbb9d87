"""The parts of `turnward eval`: what it keeps, how it plays each method, and what it reports."""
