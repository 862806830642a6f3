"""Conversations, and runs that survive a disconnect, a deploy and a crash."""
