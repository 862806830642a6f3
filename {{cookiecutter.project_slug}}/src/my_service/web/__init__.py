"""The life of a request: admission, budget, disconnects, problem replies and the server."""
