"""A shuffle's rows while they fit in memory."""
