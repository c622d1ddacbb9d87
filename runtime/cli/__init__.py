"""The `turnward` command."""
