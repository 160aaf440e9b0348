"""Running a function in both modes from the same state, and reporting what differs."""
