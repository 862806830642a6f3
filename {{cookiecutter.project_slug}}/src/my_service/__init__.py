"""An async service in which timeouts, failures and shutdown really stop the work."""

NAME = __name__.replace("_", "-")
__version__ = "0.1.0"
