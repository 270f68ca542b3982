"""Writing LiteRT's `.tflite` files, and running them."""
