"""The scripts behind the manual's figures. They are not in the wheel: run `python -m figures` in a checkout."""
