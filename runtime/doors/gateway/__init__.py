"""One port: WebSocket turns, the HTTP API, the proxy and the monitor page."""
