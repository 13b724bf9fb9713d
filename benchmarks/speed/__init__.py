"""Times, throughput and memory."""
