"""Agent keys."""
