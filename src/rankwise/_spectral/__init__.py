"""The spectrum of a matrix, and every metric that is read from it."""
