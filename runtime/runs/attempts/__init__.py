"""A run of several attempts: each works in a copy of the work tree, and the best change is applied."""
