"""Works out what the recorded facts mean, for any cause to use. It reads `_source`, and words nothing."""
