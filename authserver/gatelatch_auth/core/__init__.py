"""Infrastructure that every other layer uses: the database, transactions and the application context."""
