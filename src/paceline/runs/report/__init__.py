"""A run or a comparison as one HTML page, with no script and nothing from outside."""
