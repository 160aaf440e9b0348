"""Each module has `inputs()`, an ordinary Python `eager`, and `by_hand`, the same in `lax`."""
