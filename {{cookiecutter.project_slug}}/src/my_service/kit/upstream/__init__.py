"""The outbound HTTP client: limits, timeouts, retries and error translation."""
