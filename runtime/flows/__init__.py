"""What each command does inside its turn."""
