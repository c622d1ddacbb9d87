"""Opens and supervises the actors, runs turns, and faces the outside."""
