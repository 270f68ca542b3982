"""Ops that become a Loop, and the lists that pass through one."""
