"""What an agent turn adds to a plain one: tools, sub-agents and the stop-loss."""
