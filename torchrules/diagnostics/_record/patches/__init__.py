"""The patches on torch, and the listeners that they tell."""
