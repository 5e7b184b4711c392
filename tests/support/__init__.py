"""What the tests share: the devices, the peers' vectors, references and comparisons."""
