"""Many rows at once: reading them, answering them, and keeping the answers."""
