"""`gatepost bench`: compares engines and models on the owner's machine."""
