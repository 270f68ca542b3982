"""Every op as a formula over the primitives, and every opset in terms of the newest."""
