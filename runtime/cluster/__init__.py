"""Turns beyond one connection or process: leases, peers, and through Valkey or Redis, many nodes."""
