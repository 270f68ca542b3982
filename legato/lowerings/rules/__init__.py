"""The lowerings, a file for each family of ops. Every file here is imported on first use."""
