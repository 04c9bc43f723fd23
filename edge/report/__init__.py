"""The physician's report, and what a study's marks add up to."""
