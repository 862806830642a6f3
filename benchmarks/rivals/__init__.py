"""The same service, as a careful user would write it on FastAPI and uvicorn."""
