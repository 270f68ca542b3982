"""`legato quantize`. `pipeline.py` lists the methods, and `driver.py` measures what they wrote."""
