"""Sample stores in memory and on disk, and the content-addressed cache."""
