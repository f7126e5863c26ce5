"""HDF5, through h5py: `file` makes a tree of one, and `guards` stands between libhdf5 and its bytes."""
