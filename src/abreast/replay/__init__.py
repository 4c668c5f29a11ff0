"""`abreast replay`: runs a recorded step again, compares its bits with the record, and looks inside it."""
