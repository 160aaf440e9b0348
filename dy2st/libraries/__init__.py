"""What dy2st knows of each library."""
