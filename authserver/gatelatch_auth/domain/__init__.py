"""Tables and services. Nothing here handles an HTTP request."""
