"""What outlives a turn: histories, and the store behind the ledger."""
