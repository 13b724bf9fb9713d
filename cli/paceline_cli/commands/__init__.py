"""The commands, by what they are for. `main` puts them in their groups."""
