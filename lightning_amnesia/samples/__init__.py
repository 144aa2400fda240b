"""Which sample is which: ids, positions, checksums of rows, and loaders without the forgotten samples."""
