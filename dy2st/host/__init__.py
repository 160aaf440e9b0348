"""The host side of a program, as data: reads, guards, writes and a result."""
