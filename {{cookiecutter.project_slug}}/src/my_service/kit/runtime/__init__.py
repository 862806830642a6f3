"""Start-up, settings, the server, and the order of shutdown."""
