"""A worker's part of one attempt: it fetches, supervises and reports."""
