"""One decoder assembled from a config, with its loss and its generation loop."""
