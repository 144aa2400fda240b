"""The files on disk. The only h5py, and no Lightning."""
