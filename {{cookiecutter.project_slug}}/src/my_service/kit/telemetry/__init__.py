"""Logs, metrics and traces. Nothing leaves the process unless it is configured to."""
