"""Finds the state that no library lists: whatever the script changes as it trains."""
