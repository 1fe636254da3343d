"""The request pipeline: authenticate, rate-limit, authorize, validate, deduplicate, execute, sanitize."""
