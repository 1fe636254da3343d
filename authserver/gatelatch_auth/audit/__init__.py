"""The audit record's table and writer."""
