"""Beyond one process: Ray Data, and an HTTP server."""
