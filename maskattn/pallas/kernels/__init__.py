"""The kernels. Each family has a folder, and the modules here are what families share."""
