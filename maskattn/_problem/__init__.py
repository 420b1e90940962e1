"""A checked call, as every backend gets it: mask, score terms, K/V source and tile schedule."""
