"""The keys that sign the server's JWTs."""
