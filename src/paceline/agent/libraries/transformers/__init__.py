"""Hugging Face's `Trainer`, and those built on it, such as TRL's."""
