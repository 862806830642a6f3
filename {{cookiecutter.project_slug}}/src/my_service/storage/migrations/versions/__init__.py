"""`make migration` writes its files here."""
