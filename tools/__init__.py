"""Scripts for those who work on turnward. They are not installed with it."""
