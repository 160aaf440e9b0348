"""What a trace reads and writes: shadows of outside objects, their guards, and the journal."""
