"""Recognising a call of one of torch's ops and reading its arguments, for `override`."""
