"""Analyses and wording that several causes share."""
