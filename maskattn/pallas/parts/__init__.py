"""The kernels' building blocks: tiles in registers, SMEM and GMEM, the pipeline and the grid."""
