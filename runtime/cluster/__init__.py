"""Many gateways as one, through Valkey or Redis (extra `cluster`)."""
