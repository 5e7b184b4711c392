"""Reading and writing other libraries' files: the containers here, and the layouts of layers in `conventions`."""
