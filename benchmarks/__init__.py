"""Scripts that measure turnward. Each prints its method's figures; none is a test."""
