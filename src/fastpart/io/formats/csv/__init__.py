"""CSV files and lines of text."""
