"""HTTP serving for both servers: the ASGI base, the gunicorn worker, limits, logs and metrics."""
