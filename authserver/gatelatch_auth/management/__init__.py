"""The management API, through which the operator's application manages its customers by external ID."""
