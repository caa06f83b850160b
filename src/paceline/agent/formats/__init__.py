"""All that is stored, or sent between our processes."""
