"""What the loop measures, and how it tells the job."""
