"""Things to play with in a notebook, each made in one call. docs/course-api.md describes each name."""

__all__: list[str] = []
