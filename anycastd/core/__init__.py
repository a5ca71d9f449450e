"""The rules, as pure functions of bytes and numbers. Nothing here does I/O."""
