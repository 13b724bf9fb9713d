"""Tables as files: text, JSON, Excel and Parquet."""
