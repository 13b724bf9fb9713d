"""The sections that any trainer's spec may have."""
