"""The first-use check: a kernel passes a test on the card before a program relies on it."""
