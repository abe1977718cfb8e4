"""What lies between kernels: chains of elementwise nodes and changes of layout."""
