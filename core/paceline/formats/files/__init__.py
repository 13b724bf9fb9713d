"""Users' files and folders, whatever they hold."""
