"""How a tree grows. Nothing here touches a row, so it serves every back end."""
