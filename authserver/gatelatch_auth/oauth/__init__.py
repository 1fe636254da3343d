"""The OAuth 2.1 protocol: endpoints, grant types, client authentication and tokens."""
