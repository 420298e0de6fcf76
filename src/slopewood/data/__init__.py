"""Reading a user's table, target and weights, and turning them into features and bins."""
