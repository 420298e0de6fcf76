"""How a tree grows. Nothing here touches a row, so all of it serves every back end."""
