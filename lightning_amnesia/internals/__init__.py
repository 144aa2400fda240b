"""Every private attribute of Lightning and torch that the package touches, and every patch on their objects."""
