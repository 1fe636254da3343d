"""Types and infrastructure that every layer of the resource server uses."""
