"""From format 2 to format 3: families."""
