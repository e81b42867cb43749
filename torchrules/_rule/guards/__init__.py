"""What would be a silently wrong gradient, turned into an error."""
