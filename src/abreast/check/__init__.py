"""`abreast check`: probes in a script's processes write down what they see, and judges outside the job compare it."""
