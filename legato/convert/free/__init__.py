"""`--free`: making a fixed axis symbolic."""
