"""Users, their credentials and their browser sessions."""
