"""The state of a run's attached objects, as files of safetensors and JSON."""
