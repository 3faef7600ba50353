"""The quantities defined in the two papers: IMD families, bounds and margins."""
