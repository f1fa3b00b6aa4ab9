"""The content of the course: its list of lessons, and their exercises, diagrams and sample text."""
