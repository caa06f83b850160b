"""The Python API. Import its names from `paceline`; these modules are private."""
