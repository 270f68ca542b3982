"""Giving each parameter one array again, where an exporter has merged or copied them."""
