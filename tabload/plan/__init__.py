"""Steps, and the tables that they make."""
