"""The online softmax, its guard for fully masked rows, and the merge of partial results."""
