"""Factoring under a penalty on the number of column pairs."""
