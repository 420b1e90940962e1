"""The Mosaic GPU kernels. Nothing in this package is public: configure it with `Pallas`."""
