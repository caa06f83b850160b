"""Who takes part, who is to blame, and whether to restart. No input or output happens here."""
