"""Getting conda-forge's Caffe onto this machine, and compiling against it."""
