"""The lessons' fixed diagrams, with one module for each subject. `plots.diagram` finds them by name."""
