"""A plan as its user sees it: figures, text, a picture and an estimate of its time."""
