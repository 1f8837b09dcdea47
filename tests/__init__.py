"""A regular package, so that one of the same name among the installed libraries cannot hide it."""
