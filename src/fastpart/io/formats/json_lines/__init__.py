"""JSON Lines: one JSON object on each line. It is read, and not written."""
