"""What everything uses, and nothing of the domain."""
