"""What happened while the script ran. Nothing here knows a diagnosis."""
