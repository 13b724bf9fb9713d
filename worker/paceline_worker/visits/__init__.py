"""Users' looks inside a running attempt. The `reception` serves them, with a `porter` among the job's processes."""
