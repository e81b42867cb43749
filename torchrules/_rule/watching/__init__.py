"""Running a method that is not proved closed, and seeing what it does."""
