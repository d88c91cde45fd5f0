"""From names to plugins, and from a plugin to a mixer that fits a site. Needs torch alone."""
