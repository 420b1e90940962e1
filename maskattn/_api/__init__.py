"""The public functions: check once, into one typed record; choose; run."""
