"""Turns beyond one connection or process: leases, and one cluster of workers, neighbours and nodes."""
