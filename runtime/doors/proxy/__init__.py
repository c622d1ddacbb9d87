"""The proxy: a door that looks like a model's server, in any of the three formats."""
