"""Chats and plain text, as rows and as tokens."""
