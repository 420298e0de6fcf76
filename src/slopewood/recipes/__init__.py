"""From parameters to fits: one plain fit, or several that choose settings for a last one."""
