"""Tasks for the ops that are more than a loop: products, convolution and pooling."""
