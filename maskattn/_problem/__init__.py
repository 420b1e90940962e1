"""The record of a checked call, and its parts: masks, score terms, sources and the schedule."""
