"""The routes. Each says what is done; the store says how."""
