"""The back end that runs on the C++ runtime in `ggtool/native`."""
