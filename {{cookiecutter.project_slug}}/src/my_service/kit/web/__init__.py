"""The life of a request: access, admission, budget, disconnects, streams and problem replies."""
