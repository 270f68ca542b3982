"""Ops that resample images, and those of object detection."""
