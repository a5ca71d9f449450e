"""What an operator needs around a running daemon."""
