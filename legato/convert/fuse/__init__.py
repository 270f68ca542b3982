"""`--fuse`: fewer and larger nodes."""
