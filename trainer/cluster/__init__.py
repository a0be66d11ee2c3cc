"""Tasks, and how they start, meet and recover."""
