"""Running a scheduled graph."""
