"""Keeps the ledger beyond this process: in SQLite, or in a broker."""
