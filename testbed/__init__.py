"""Real parts of a cluster on one machine, for tests and benchmarks. Each is a context manager that tears itself down.

    sudo python -m testbed network|ssh|slurm|ray [--rate 100mbit] [COMMAND ...]

sets one up, runs the command or a shell, and tears it down.
"""
