"""Actor, supervisor, bus and turn. Nothing here knows about models."""
