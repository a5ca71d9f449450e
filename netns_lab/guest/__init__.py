"""A QEMU guest that runs this machine's own programs on another kernel, with the module loaded."""
