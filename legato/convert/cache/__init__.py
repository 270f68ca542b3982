"""`--cache-length`: a decoder whose cache has a fixed size.

The number of past tokens stops being a size and becomes a value. Each axis that grew with it gets
its greatest length, and holds its true elements first and then *padding*, which may be anything.

                 past      new   padding
    cache        a  b  c   d     .  .  .  .
    mask         1  1  1   1     0  0  0  0

Whatever the model computed from the length, such as positions and windows, still gets the true one.
"""
