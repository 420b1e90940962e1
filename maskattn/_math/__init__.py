"""The softmax, its guard for empty rows, and the merge of partial results."""
