"""JWT single sign-on (the hand-over): the operator's application asserts its user in a signed token."""
