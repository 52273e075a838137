"""Intake of user input, and every difference between array backends."""
