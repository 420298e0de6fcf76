"""From a user's table, target and weights to numbers and bins."""
