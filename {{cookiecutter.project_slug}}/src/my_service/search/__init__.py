"""The fan-out example: ask several sources at once. Replace it with your own feature."""
