"""Federated sign-in with an OpenID Connect provider or GitHub."""
