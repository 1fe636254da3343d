"""Programs that act as a service account, by client credentials or by a trust rule."""
