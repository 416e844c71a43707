"""What a format's reader and its writer both need to know about it."""
