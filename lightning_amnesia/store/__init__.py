"""The files on disk, as docs/format.md specifies them. Nothing here imports Lightning, and only this uses h5py."""
