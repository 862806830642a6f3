"""The practice upstream: a real HTTP server with scripted faults, for `demo` and the tests."""
