"""The Anycast TCP daemon. Its interface is the command line: every Python name is private."""
