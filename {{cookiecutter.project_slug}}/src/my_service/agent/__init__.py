"""The agent that this service offers: its prompt, its tools, and how they are put together."""
