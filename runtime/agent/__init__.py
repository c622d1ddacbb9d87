"""What an agent turn adds to a plain one: tools, sub-agents, history and the stop-loss."""
