"""How trees are grown. Nothing here reads the rows, so every back end shares this code."""
