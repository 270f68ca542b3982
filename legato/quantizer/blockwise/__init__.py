"""`--weights int4`: matrices with a scale for each block of a row. `method.py` is the way in."""
