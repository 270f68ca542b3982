"""`convert`: cutting a graph, and changing its dimensions, its precision and its opset."""
