"""What a model holds, what it costs and what a target would refuse."""
