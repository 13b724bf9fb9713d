"""The files that users bring and take home, read without torch."""
