"""Whole recordings against their lesions: labels, cached scores, counts and the report."""
