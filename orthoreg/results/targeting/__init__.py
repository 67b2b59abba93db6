"""Effects that are learnt for each row, and rules for whom to treat."""
