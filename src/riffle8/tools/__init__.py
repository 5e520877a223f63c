"""What the commands measure and report, as functions that return data."""
