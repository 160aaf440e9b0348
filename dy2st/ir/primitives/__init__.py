"""Operations that dy2st adds to the graph."""
