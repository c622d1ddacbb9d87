"""Child processes that cannot outlive the work that they were started for."""
