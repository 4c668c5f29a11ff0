"""Each module turns runs into what one section of the report shows, within the limits, and notes what it left out."""
