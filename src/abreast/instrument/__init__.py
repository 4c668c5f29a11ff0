"""What tools need to observe a job: a config for their probes, and a runner of trials."""
