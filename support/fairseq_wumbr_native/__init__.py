"""The C++ kernels of fairseq_wumbr: one module for each .cpp file here. Not a public API."""
