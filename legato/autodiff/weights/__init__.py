"""Which stored arrays are weights. `verdicts.py` decides, on the evidence of the other files."""
