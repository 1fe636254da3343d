"""User authentication: passwords, MFA, federation and JWT single sign-on."""
