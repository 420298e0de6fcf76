"""Every parameter, declared once with its default, its range and its meaning."""
