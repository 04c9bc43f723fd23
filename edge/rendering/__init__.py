"""HTML and CSV out."""
