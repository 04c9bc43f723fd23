"""Several patients on one workstation: their beds, the engine that they share, and the overview page."""
