"""The palette and the shapes that the plots and the course's diagrams are drawn with, on matplotlib."""
