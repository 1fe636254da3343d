"""The back channel: the endpoints that resource servers call."""
