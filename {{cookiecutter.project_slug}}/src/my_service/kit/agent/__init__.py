"""The agent. Start with `prompt.py` and `tools.py`; `loop.py` is the whole algorithm."""
