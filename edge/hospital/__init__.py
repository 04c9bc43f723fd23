"""What goes to a hospital's systems: DICOM, notifications and metrics."""
