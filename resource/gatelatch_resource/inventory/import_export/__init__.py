"""Export and import, as JSON and as CSV."""
