"""A run: an agent's command, all that it does with models, its checks, and the record that it leaves."""
