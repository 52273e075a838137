"""From files and models to named matrices, and from those to a `Report`."""
