"""Schemas, settings, policy and infrastructure that both servers use."""
