"""The OAuth flow log: the steps that each client completed, and why one was rejected."""
