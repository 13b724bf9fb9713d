"""The workload that runs a user's command.

On each of the job's workers an `agent` starts the command below a `keeper`, reads its output and copies its output
folder. The first worker's agent also serves the `coordinator`, to which every agent and every rank's `paceline.job`
connects.
"""
