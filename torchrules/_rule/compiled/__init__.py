"""A rule under torch.compile and torch.export."""
