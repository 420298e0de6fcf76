"""One plain fit. Only this package turns parameters into the loop's collaborators."""
