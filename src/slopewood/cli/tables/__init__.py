"""Tables in files. Libraries split them into cells; these modules decide what the cells mean."""
