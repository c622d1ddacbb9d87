"""Best-of-N and the verifier's operations, for commands and tools alike."""
