"""Encodes keys so that their plain order is Spark's, and sorts them."""
