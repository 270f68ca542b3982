"""What the machine and its operating system allow this process."""
