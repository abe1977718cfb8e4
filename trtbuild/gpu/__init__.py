"""The CUDA driver, as far as trtbuild needs it. It works in whichever context is current."""
