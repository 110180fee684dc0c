"""Time to an answer within 3%, beside devinterp."""
