"""What a run writes down and shows. Only rank 0 does either. Importing it does not load torch."""
