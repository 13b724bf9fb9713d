"""The database, which is the truth about every job. Each module holds the transactions of one subject."""
