"""Finding a model: paths, downloads, the converter and the cache folder."""
