"""The users and organizations of the operator's application, identified by their external IDs."""
