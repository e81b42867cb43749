"""Every private torch name, and every difference between torch versions. Each name has one module."""
