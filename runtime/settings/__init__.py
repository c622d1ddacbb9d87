"""Where settings come from: files, variables, changes at run time, and a turn's own options."""
