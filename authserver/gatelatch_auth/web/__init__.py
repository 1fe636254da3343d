"""What all routes share: sessions, guards, forms, template filters and error pages."""
