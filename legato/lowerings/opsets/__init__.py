"""Respelling nodes between the opset that rules read and those of files."""
