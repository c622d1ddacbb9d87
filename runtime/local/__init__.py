"""A small model on this computer, reached through the ordinary upstream client."""
