"""What clinicians see: the live page, the review page and the report."""
