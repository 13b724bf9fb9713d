"""System curves: what a job or a worker uses of its cores, memory, disk and GPUs."""
