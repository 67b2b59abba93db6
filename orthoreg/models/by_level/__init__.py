"""An effect for each of thousands of levels, in time linear in the rows."""
