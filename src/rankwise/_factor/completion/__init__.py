"""Factor a matrix from its observed entries: `solve.complete` and its steps."""
