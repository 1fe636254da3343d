"""Users' identities at external providers."""
