"""The APIs through which a model can be called, and what they have in common."""
