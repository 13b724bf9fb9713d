"""Named models, what they were made from, and what therefore may not be deleted."""
