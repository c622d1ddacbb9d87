"""The Python API: embedded in Trio, asyncio or threads, or over the network."""
